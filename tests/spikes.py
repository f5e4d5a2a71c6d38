"""A run of 5 ms inferences with their evidence, of which a few take longer for a known cause."""

from protocol.vocabulary import EVIDENCE_PREFIX
from tests.scripts import Script, Span

MS = 10**6
PERIOD_NS = 100 * MS


def inference(start, network="net", layer="conv", wait=0, collection=0, **attributes):
    """The time that it waits for a core falls in `layer`, and another thread's collection in `head`."""
    middle = start + 3 * MS + wait
    end = middle + 2 * MS + collection
    evidence = {"cpu_ns": 5 * MS, "cpu_wait_ns": wait, "gc_ns": collection, "own_gc_ns": 0, "shared_thread": 0}
    labelled = {EVIDENCE_PREFIX + name: value for name, value in evidence.items()}
    labelled |= {f"text:{name}": value for name, value in attributes.items()}
    return Span(
        network, start, end, children=[Span(layer, start, middle), Span("head", middle, end)], attributes=labelled
    )


def spiky(start=10**9, script=None, **names):
    """Of 40 inferences, number 20 waits 30 ms for a core, and number 30 is stopped for 20 ms by a collection."""
    script = script or Script()
    spikes = {20: {"wait": 30 * MS}, 30: {"collection": 20 * MS}}
    for number in range(40):
        script.run(inference(start + number * PERIOD_NS, id=f"r{number}", **spikes.get(number, {}), **names))
    return script
