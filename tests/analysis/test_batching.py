"""The report, the table and the trace say the same wherever batches end, and agree with a plain oracle.

Timelines go in as bytes, and only what a user gets is looked at. `findings` alone knows how to make a batch end.
"""

import csv
import io
import itertools
from collections import Counter, defaultdict

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import protocol as p
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.analysis.report import document
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.client.stream import Decoder
from profiling_daemon.exports.table import write_csv
from profiling_daemon.exports.trace import write_perfetto
from protocol import extension as x
from protocol.timeline import STATIC, pack_records
from tests.peers import packets_of
from tests.reports import networks
from tests.scripts import Script, Span, daemon_stream, encoded
from tests.traces import slices

OPENING = p.encode(p.Metadata(42, "app")) + p.encode(p.TimelineDirectory())
PAUSE = b"".join(pack_records([encoded(p.Label(STATIC | 1 << 50, "." * 4000))] * 70))  # longer than any span waits
UNCUT = 1 << 30
quick = settings(max_examples=60, suppress_health_check=[HealthCheck.too_slow])


def findings(chunks, batch_size=1, live=False):
    """By default a batch ends with each chunk. A `live` reader also asks for results there."""
    reader = PipeReader(batch_size)
    decoder = Decoder()
    for chunk in chunks:
        for event in decoder.feed(chunk):
            yield from reader.feed(event)
        if live:
            yield from reader.catch_up(0)
    yield from reader.read([])


class Kept(io.BytesIO):
    def close(self):
        pass


def results(chunks, **options):
    """Each view takes each finding as soon as it is made, as in the commands."""
    table = Kept()
    trace = Kept()
    write_csv(findings(chunks, **options), table)
    write_perfetto(findings(chunks, **options), trace)
    rows = sorted(csv.DictReader(io.StringIO(table.getvalue().decode())), key=lambda row: list(row.values()))
    return document(Summary(findings(chunks, **options))), rows, slices(trace.getvalue())


@st.composite
def spans(draw, names=("detect", "track"), depth=0, earliest=100, latest=200):
    """Children overlap one another at will, and may begin just before their parent or end just after it."""
    start = draw(st.integers(earliest, latest))
    end = draw(st.integers(start, latest))
    inner = spans(("conv", "pool"), depth + 1, start - 2, end + 2)
    return Span(
        draw(st.sampled_from(names)),
        start,
        end,
        draw(st.sampled_from([7, 8])),
        draw(st.sampled_from(["CPU", "NPU"])),
        draw(st.dictionaries(st.sampled_from(["CPU time", "Wall"]), st.integers(0, 99), max_size=2)),
        draw(st.lists(inner, max_size=3 - depth)),
    )


def walk(span, network=None, parent=None):
    yield span, network or span.name, parent
    for child in span.children:
        yield from walk(child, network or span.name, span)


def self_time(span):
    ticks = range(span.start, span.end)
    return sum(not any(child.start <= tick < child.end for child in span.children) for tick in ticks)


def check(inferences, script, report, table, trace):
    everything = [entry for inference in inferences for entry in walk(inference)]
    layered = Counter(inference.name for inference in inferences if inference.children)
    totals, rows, drawn = defaultdict(Counter), [], Counter()
    for span, network, parent in everything:
        backend = span.backend if parent else ""
        duration = span.end - span.start
        figures = {"count": 1, "total_ns": duration, "self_ns": self_time(span), **span.measurements}
        if not parent and not span.children and network in layered:
            figures["self_ns"] = 0  # it is no time between layers
        totals[network, span.name, backend].update(figures)
        guid = script.guids[span]
        place = [guid, script.guids.get(parent, ""), span.thread, span.start, duration, self_time(span)]
        rows.append(["layer" if parent else "inference", network, span.name, backend, *place])
        for name, ns in span.measurements.items():
            rows.append(["measurement", network, name, backend, "", guid, "", span.start, ns, ""])
        arguments = [(f"{name} (ns)", ns) for name, ns in span.measurements.items()]
        arguments += [("backend", backend)] if parent else []
        drawn[span.name, span.start, span.end, tuple(sorted(arguments))] += 1

    reported = []
    for network in networks(report):
        assert network["inferences_with_layers"] == layered[network["name"]]
        whole = {"name": network["name"], "backend": "", "self_ns": network["between_layers"]["total_ns"]}
        for row in [network["inferences"] | whole, *network["layers"]]:
            figures = {key: row[key] for key in ("count", "total_ns", "self_ns")}
            figures |= {reading["name"]: reading["total_ns"] for reading in row["measurements"]}
            reported.append(((network["name"], row["name"], row["backend"]), figures))
    assert (dict(reported), len(reported), report["complete"]) == (totals, len(totals), True)
    columns = "kind network name backend id parent_id thread start_ns duration_ns self_ns"
    exported = [[row[column] for column in columns.split()] for row in table]
    assert sorted(exported) == sorted([str(value) for value in row] for row in rows)
    assert Counter(item[:4] for item in trace.elements()) == drawn


def interleaved(random, sequences):
    """Each sequence keeps its own order."""
    turns = [iterator for sequence in sequences for iterator in [iter(sequence)] * len(sequence)]
    random.shuffle(turns)
    return [next(iterator) for iterator in turns]


def cut(random, sequence):
    places = sorted(random.sample(range(len(sequence) + 1), min(len(sequence), random.randint(1, 8))))
    return [sequence[start:end] for start, end in itertools.pairwise([0, *places, len(sequence)])]


def packets(pieces):
    return b"".join(pack_records(pieces))


def scripted(inferences):
    script = Script()
    for inference in inferences:
        script.run(inference)
    return script


@quick
@given(st.lists(spans(), min_size=1, max_size=4), st.randoms(use_true_random=True))
def test_records_in_any_order_with_cuts_at_any_byte(inferences, random):
    """Names, structure, measurements and children may all come after the end of the span that they belong to."""
    script = scripted(inferences)
    sequences = [script.structure, *([text] for text in script.texts)]
    for start, *measurements, end in script.pieces_of.values():
        sequences += [[start, end], *([measurement] for measurement in measurements)]
    pieces = interleaved(random, sequences)
    stream = OPENING + packets(script.vocabulary) + b"".join(packets([piece]) for piece in pieces)
    whole = results([stream], batch_size=UNCUT)
    check(inferences, script, *whole)
    assert results(cut(random, stream)) == whole


@quick
@given(st.lists(spans(), min_size=1, max_size=4), st.randoms(use_true_random=True), st.booleans())
def test_spans_that_stay_open_over_long_pauses_or_while_results_are_asked_for(inferences, random, live):
    """A span starts before its children do, but may end before them."""
    script = scripted(inferences)

    def sent(span):
        start, *rest = script.pieces_of[span]
        inner = interleaved(random, [sent(child) for child in span.children])
        starts = {script.pieces_of[descendant][0] for descendant, _, _ in walk(span)}
        last_start = max((place + 1 for place, piece in enumerate(inner) if piece in starts), default=0)
        return [start, *inner[:last_start], *interleaved(random, [inner[last_start:], rest])]

    groups = cut(random, interleaved(random, [sent(inference) for inference in inferences]))
    chunks = [OPENING + packets(script.vocabulary + script.texts + script.structure)]
    chunks += [packets(group) + (b"" if live else PAUSE) for group in groups]
    whole = results([b"".join(chunks)], batch_size=UNCUT)
    check(inferences, script, *whole)
    assert results(chunks, live=live) == whole


@pytest.mark.parametrize("live", [False, True])
def test_children_of_40_and_50_in_100_leave_50_between_layers(live):
    script = scripted([Span("net", 1000, 1100, children=[Span("a", 1000, 1040), Span("b", 1000, 1050)])])
    chunks = [OPENING + packets(script.vocabulary + script.texts + script.structure)]
    chunks += [packets([piece]) + PAUSE for piece in script.pieces]
    [network] = networks(document(Summary(findings(chunks, live=live))))
    assert network["between_layers"]["total_ns"] == 50


@pytest.mark.parametrize("live", [False, True])
def test_a_span_waits_longer_for_the_declaration_of_its_layer(live):
    inferences = [Span("net", 1000, 1100, children=[Span("a", 1000, 1040, children=[Span("b", 1000, 1010)])])]
    script = scripted(inferences)
    chunks = [OPENING + packets(script.vocabulary + script.pieces), PAUSE, PAUSE]
    check(inferences, script, *results([*chunks, packets(script.texts + script.structure)], live=live))


@settings(quick, max_examples=25)
@given(st.lists(st.sampled_from(["sent", "sent", "lost", "dropped", "malformed", "gap", "clock"]), max_size=12))
@example(["lost", "sent", "dropped", "dropped", "sent", "malformed", "sent", "malformed", "clock", "gap"])
def test_losses_and_times_of_day(steps):
    script = Script()
    chunks = [daemon_stream({x.RuntimeInfo(1, 42, "app_42", "app"): script.timeline()}) + p.encode(x.Clock(1, 5, 1))]
    for number, step in enumerate(["sent"] * 3 + steps + ["sent"], 1):
        start = 1000 * number
        if step == "dropped":
            script.drop_spans(number)
        script.run(Span("net", start, start + 100, children=[Span("conv", start + 10, start + 50)]))
        chunks += {
            "malformed": [p.encode(p.TimelineMessages(b"\xff" * 8))],
            "gap": [p.encode(x.Gap(1, "too slow"))],
            "clock": [p.encode(x.Clock(start, number * 10**6, 1))],
        }.get(step, [])
        chunks += [script.take()][step == "lost" :]
    assert results(chunks) == results(chunks, batch_size=UNCUT)


@pytest.mark.parametrize("name", ["conv-late.pipe", "two-threads.pipe", "lossy.pipe", "armnn-23.08-async.pipe"])
def test_real_recordings(name):
    chunks = [b"".join(group) for group in itertools.zip_longest(*[iter(packets_of(name))] * 2, fillvalue=b"")]
    assert results(chunks) == results(chunks, batch_size=UNCUT)


def test_runtimes_of_one_process_keep_their_tracks():
    infos = [x.RuntimeInfo(number, 42, f"app_42_{number}", "app") for number in (1, 2)]
    scripts = {info: Script() for info in infos}
    chunks = [daemon_stream({info: script.timeline() for info, script in scripts.items()})]
    for start, (info, script) in itertools.product([1000, 2000], reversed(scripts.items())):
        script.run(Span(info.name, start + info.id, start + 100 - info.id))
        chunks.append(p.encode(x.Source(info.id)) + script.take() + PAUSE)
    assert results(chunks, live=True) == results(chunks, batch_size=UNCUT)
