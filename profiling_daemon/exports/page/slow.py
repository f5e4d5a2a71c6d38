"""A network's slow inferences, as `templates/slow.html` lists them."""

from dataclasses import dataclass
from typing import NamedTuple

from profiling_daemon.analysis.report import Document
from profiling_daemon.exports import cause_text
from profiling_daemon.exports.grid import Share
from profiling_daemon.quantities import format_duration

_FOREMOST = 8  # the others are folded away
_MOST_ON_A_PAGE = 500  # shared among its networks
_LEAST_SHARE = 0.001  # of the excess; less is left by rounding


class CausePart(NamedTuple):
    cause: str
    name: str
    time: str
    share: Share  # of the excess
    is_estimated: bool


class LayerPair(NamedTuple):
    """A layer's self time in a slow inference, and in a usual one."""

    name: str
    backend: str | None
    time: str
    usual_time: str
    excess: str
    length: float  # of its bar, as a fraction of the longest
    usual_length: float


@dataclass(frozen=True, slots=True)
class Listed:
    anchor: str
    item: Document  # one of the report's `slowest`

    @property
    def duration(self) -> str:
        return format_duration(self.item["duration_ns"])

    @property
    def comparison(self) -> str:
        excess = format_duration(self.item["excess_ns"])
        return f"It took {excess} more than the median, {format_duration(self.item['usual_ns'])}."

    @property
    def causes(self) -> list[CausePart]:
        return [
            CausePart(
                cause,
                cause_text.cause_name(cause),
                format_duration(part_ns),
                Share(part_ns / (self.item["excess_ns"] or 1)),
                cause in self.item["estimated_causes"],
            )
            for cause, part_ns in self.item["causes"].items()
            if part_ns >= _LEAST_SHARE * self.item["excess_ns"]
        ]

    @property
    def layers(self) -> list[LayerPair]:
        longest_ns = max([1, *(layer["self_ns"] for layer in self.item["layers"])])
        return [
            LayerPair(
                cause_text.layer_name(layer),
                layer["backend"],
                format_duration(layer["self_ns"]),
                format_duration(layer["usual_ns"]),
                f"+{format_duration(layer['excess_ns'])}",
                layer["self_ns"] / longest_ns,
                layer["usual_ns"] / longest_ns,
            )
            for layer in self.item["layers"]
        ]

    @property
    def facts(self) -> list[tuple[str, str]]:
        """Its attributes, and the processes that ran while it waited for a core."""
        facts = [(name, str(value)) for name, value in self.item["attributes"].items()]
        for neighbour in self.item["neighbours"]:
            used = format_duration(neighbour["cpu_ns"])
            process = f"{cause_text.process_name(neighbour)} (pid {neighbour['pid']})"
            facts.append(("Ran meanwhile", f"{process}, for about {used}"))
        return facts


class SlowList(NamedTuple):
    sentence: str
    foremost: list[Listed]
    others: list[Listed]
    unlisted: int  # those that were explained, and that the page has no room for

    @property
    def listed(self) -> list[Listed]:
        return [*self.foremost, *self.others]


def slow_list(network: Document, explained: int, anchor: str, network_count: int) -> SlowList:
    """`explained` is how many stood out. Each cause gets a turn among the foremost."""
    items = cause_text.shown(network, max(_FOREMOST, _MOST_ON_A_PAGE // network_count))
    foremost = {id(item) for item in cause_text.shown(network, _FOREMOST)}
    listed = [Listed(f"{anchor}-slow-{rank}", item) for rank, item in enumerate(items, 1)]
    return SlowList(
        cause_text.tail_sentence(network),
        foremost=[each for each in listed if id(each.item) in foremost],
        others=[each for each in listed if id(each.item) not in foremost],
        unlisted=explained - len(listed),
    )
