"""Why inferences were slow, in words, for every place that says it.

An `item` is one of a network's `slowest` in the report, or what `SlowInference.document` gives.
"""

from collections.abc import Iterable

from profiling_daemon.analysis.causes.explanation import Cause, Circumstance
from profiling_daemon.analysis.causes.tail import in_turns
from profiling_daemon.analysis.report import Document
from profiling_daemon.quantities import format_duration, listed, plural

_NAMES = {
    Cause.FIRST_RUN: "the first run",
    Cause.INPUT: "a larger input",
    Cause.CPU_WAIT: "waiting for a core",
    Cause.THROTTLED: "throttled by a CPU limit",
    Cause.GARBAGE_COLLECTION: "garbage collection",
    Cause.PAGE_FAULTS: "page faults",
    Cause.BLOCKED: "blocked",
    Cause.WORK: "extra work",
    Cause.PROFILER: "the profiler's own work",
    Cause.UNKNOWN: "unexplained",
}
_ADVICE = {
    Cause.FIRST_RUN: "warm the model up before it serves.",
    Cause.INPUT: "cap or split large inputs, or queue them apart.",
    Cause.CPU_WAIT: "give it cores of its own, or use fewer threads.",
    Cause.THROTTLED: "raise the limit, or use fewer threads.",
    Cause.GARBAGE_COLLECTION: "call gc.freeze() after loading; make fewer objects.",
    Cause.PAGE_FAULTS: "reuse buffers, and warm up with the largest input.",
    Cause.BLOCKED: "look for a lock, I/O, or a busy Python thread that holds the GIL.",
    Cause.WORK: "see what those layers do only now and then.",
    Cause.PROFILER: "ignore it. It reads each ONNX session's profile once.",
    Cause.UNKNOWN: "start from the layers named, or add finer spans.",
}
_NOTES = {
    Circumstance.AFTER_PAUSE: "the first after a pause",
    Circumstance.NEW_SHAPE: "an input shape not seen before",
    Circumstance.UNMATCHED_INPUT: "no other input was nearly as large",
    Circumstance.FREQUENCY_DROP: "the CPU's frequency had dropped",
    Circumstance.SHARED_THREAD: "its thread was shared with other tasks",
    Circumstance.PROFILED: "its layers were being timed, which slows it",
    Circumstance.LOST_DATA: "data was lost during it",
}
_NOTABLE_PART = 0.1  # of the excess; a smaller one is left out of a sentence
_OUR_PROCESS = "profiling-daemo"  # the kernel keeps 15 bytes of a name
_MAX_PARTS = 3
_MAX_LAYERS = 2
_MAX_ATTRIBUTES = 4
_MAX_VALUE_LENGTH = 32
_FEWEST_TO_JUDGE = 3
_MANY = 100  # inferences, from which a part of them is given as a percentage


def cause_name(cause: str) -> str:
    return _NAMES[Cause(cause)]


def advice(cause: str) -> str:
    """A line on what usually helps."""
    name = cause_name(cause)
    return f"{name[0].upper()}{name[1:]}: {_ADVICE[Cause(cause)]}"


def note_text(note: str) -> str:
    return _NOTES[Circumstance(note)]


def layer_name(layer: Document) -> str:
    """What to call one of an item's layers."""
    if layer["between"]:
        return "(between layers)"
    return "(unknown)" if layer["name"] is None else layer["name"] or "(unnamed)"


def process_name(neighbour: Document) -> str:
    return "the profiler" if neighbour["name"] == _OUR_PROCESS else neighbour["name"]


def tail_sentence(network: Document) -> str:
    """Sums up a network's slow inferences. It is empty if there are too few to compare."""
    tail = network["tail"]
    count = network["inferences"]["count"]
    if tail is None:
        return "Nothing stands out among its inferences." if count >= _FEWEST_TO_JUDGE else ""
    excess = format_duration(tail["mean_excess_ns"])
    if next(iter(tail["causes"])) == Cause.FIRST_RUN:
        return f"Nothing stands out but the first inference, which took {excess} longer than usual."

    has_first = any(item["cause"] == Cause.FIRST_RUN for item in network["slowest"])
    subject = "Apart from the first, the slowest" if has_first else "The slowest"
    sentence = (
        f"{subject} {_how_many(tail, count)} took {excess} longer than usual: {_parts(tail)}."
    )
    if tail["larger_inputs"]:
        more = " or more" if tail["at_least"] else ""
        sentence += f" Another {tail['larger_inputs']:,}{more} took what such large inputs take."
    elif tail["at_least"]:
        sentence += " More than these may stand out."
    return sentence


def _parts(tail: Document) -> str:
    if list(tail["causes"]) == [Cause.UNKNOWN]:
        return "there is no evidence of why"
    parts: list[str] = []
    for cause, part_ns in _notable(tail["causes"]).items():
        verb = "" if parts else "of that was "
        part = f"{part_ns / tail['excess_ns']:.0%} {verb}{cause_name(cause)}"
        if cause in tail["estimated_causes"]:
            part += " (estimated)"
        if cause == Cause.CPU_WAIT:
            part += _mostly_while(tail["neighbours"])
        parts.append(part)
    return "; ".join(parts)


def _how_many(tail: Document, count: int) -> str:
    if tail["count"] == 1:
        return "inference"
    if count < _MANY or tail["at_least"]:
        return f"{tail['count']:,} of {count:,}"
    percent = 100 * tail["share"]
    return f"{percent:.2g}% ({plural(tail['count'], 'inference')})"


def _mostly_while(neighbours: list[Document]) -> str:
    mostly = [neighbour for neighbour in neighbours if neighbour["share"] > 0.5]
    if mostly:
        return f", mostly while {_processes(mostly)} ran"
    return f", partly while {_processes(neighbours[:1])} ran" if neighbours else ""


def _processes(neighbours: list[Document]) -> str:
    """Names processes, with the pids of namesakes together."""
    pids_of: dict[str, list[str]] = {}
    for neighbour in neighbours:
        pids_of.setdefault(process_name(neighbour), []).append(str(neighbour["pid"]))
    names = [
        f"{name} ({'pid' if len(pids) == 1 else 'pids'} {', '.join(pids)})"
        for name, pids in pids_of.items()
    ]
    return listed(names)


def _notable(causes: dict[str, int]) -> dict[str, int]:
    least_ns = _NOTABLE_PART * sum(causes.values())
    notable = [(cause, part_ns) for cause, part_ns in causes.items() if part_ns >= least_ns]
    return dict(notable[:_MAX_PARTS])


def why(item: Document) -> str:
    """An inference's main causes, each with its part of the excess."""
    if not item["excess_ns"]:
        is_first = item["cause"] == Cause.FIRST_RUN
        return cause_name(Cause.FIRST_RUN) if is_first else "no slower than usual"
    parts = []
    for cause, part_ns in _notable(item["causes"]).items():
        part = f"{cause_name(cause)} {format_duration(part_ns)}"
        if cause in item["estimated_causes"]:
            part += " (estimated)"
        if cause == Cause.CPU_WAIT and item["neighbours"]:
            part += f", while {_processes(item['neighbours'])} ran"
        parts.append(part)
    return "; ".join(parts)


def headline(item: Document) -> str:
    """Follows a network's name: how long an inference took, and why."""
    text = f"took {format_duration(item['duration_ns'])}"
    if item["excess_ns"]:
        text += f", {format_duration(item['excess_ns'])} more than usual"
    return f"{text}: {why(item)}"


def details(item: Document) -> list[str]:
    """Phrases on where an inference's excess fell, on its attributes, and on its circumstances."""
    phrases = [_where(item), _attributes(item), *map(note_text, item["notes"])]
    return [phrase for phrase in phrases if phrase]


def _where(item: Document) -> str:
    least_ns = _NOTABLE_PART * item["excess_ns"]
    layers = [layer for layer in item["layers"] if layer["excess_ns"] >= least_ns]
    if not layers:
        return "spread over many layers" if len(item["layers"]) > _MAX_LAYERS else ""
    return ", ".join(
        f"+{format_duration(layer['excess_ns'])} "
        + ("between layers" if layer["between"] else f"in {layer_name(layer)}")
        for layer in layers[:_MAX_LAYERS]
    )


def _attributes(item: Document) -> str:
    """The attribute that explains it comes first. An input's shapes say more than its size."""
    attributes = dict(item["attributes"])
    if "input_shapes" in attributes:
        attributes.pop("input_size", None)
    names = sorted(attributes, key=lambda name: name != item["input"])
    return " ".join(f"{name}={_cut(str(attributes[name]))}" for name in names[:_MAX_ATTRIBUTES])


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 1]}…"


def shown(network: Document, top: int) -> list[Document]:
    """The slow inferences for a list with so many rows, or all for 0. Each cause gets a turn."""
    items: list[Document] = network["slowest"]
    return in_turns(items, top, lambda item: str(item["cause"])) if top else items


def advice_lines(items: Iterable[Document]) -> list[str]:
    """What usually helps, once for each cause that `why` names for some inferences."""
    causes = (cause for item in items for cause in (item["cause"], *_notable(item["causes"])))
    return [advice(cause) for cause in dict.fromkeys(causes)]
