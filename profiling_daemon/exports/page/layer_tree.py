"""A network's layers as one tree, which the page's icicle and table both draw.

    net                  branch 100%    the root is the network
      block              branch 90%     its own 5%, and everything below it
        conv             branch 85%
      (between layers)   branch 10%

A *branch* is a sum of self times, so children always fit inside their parent, even if they overlap
in time or a layer calls itself. Children are in the order in which they first ran.

ONNX and LiteRT models have no layers inside layers, but their names are paths, such as
`/encoder/layer.0/MatMul`. Those are put in *folders*, which have a branch and no other figure.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from profiling_daemon.analysis.model import is_launch_time
from profiling_daemon.analysis.report import Document
from profiling_daemon.analysis.summary import NetworkSummary
from profiling_daemon.escapes import printable
from profiling_daemon.exports import report_text
from profiling_daemon.exports.grid import Share
from profiling_daemon.quantities import format_duration

_COLOURS = 7  # `--colour-1` and so on, in base.css
_LEAST_OWN_PART = 0.25  # a type with less of its total in itself mostly holds other layers
_DEEPEST_FOLDER = 8
_TIMES = ("self", "total", "mean", "p50", "p99", "max")


@dataclass(eq=False, slots=True)
class _Node:
    kind: Literal["network", "layer", "folder", "between"]
    name: str
    figures: Document = field(default_factory=dict)  # as the report has them
    children: list["_Node"] = field(default_factory=list)
    branch: float = 0

    @property
    def share(self) -> float:
        return self.figures.get("share") or 0


@dataclass(frozen=True, slots=True)
class LayerTree:
    """The data of `assets/layers.js`."""

    parents: dict[_Node, _Node | None]  # depth first
    coloured_types: list[str]

    @property
    def has_time(self) -> bool:
        return any(node.share for node in self.parents)

    def nodes(self) -> Iterator[Document]:
        """Each node comes after its parent, and names it by index.

        They are made one at a time, since together they take five times the memory of their JSON.
        """
        indices = {node: index for index, node in enumerate(self.parents)}
        for node, parent in self.parents.items():
            yield {**_describe(node, parent), "parent": indices[parent] if parent else None}


def layer_tree(network: Document, summary: NetworkSummary) -> LayerTree:
    root = _Node("network", network["heading"], network["inferences"])
    _add_layers(root, network["layers"], summary)
    for node in _parents(root):
        own_path = f"{node.name}/"  # as of an Arm NN layer's kernels, which need no folder for it
        is_inside = all(child.name.startswith(own_path) for child in node.children)
        node.children = _in_folders(node.children, own_path if is_inside else "")
    between = network["between_layers"]
    if between["count"]:
        figures = {**between, "self_ns": between["total_ns"]}
        root.children.append(_Node("between", report_text.BETWEEN_LAYERS, figures))

    parents = _parents(root)
    for node, parent in reversed(parents.items()):
        node.branch += node.share
        if parent:
            parent.branch += node.branch
    return LayerTree(parents, _coloured_types(network))


def _add_layers(root: _Node, listed: list[Document], summary: NetworkSummary) -> None:
    """Puts each of the report's layers below its parent, in the order in which they first ran."""
    first_starts = {
        (layer.name, layer.backend): timings.first_start_ns
        for layer, timings in summary.layers.items()
    }
    nodes = [_Node("layer", report_text.name_of(figures), figures) for figures in listed]

    def first_start(node: _Node) -> int:
        return first_starts[node.figures["name"], node.figures["backend"]]

    for node in sorted(nodes, key=first_start):
        index = node.figures["parent_index"]
        parent = root if index is None else nodes[index]
        parent.children.append(node)


def _in_folders(nodes: list[_Node], prefix: str, depth: int = 0) -> list[_Node]:
    """Groups siblings by the next part of their paths. A folder of one thing is left out."""
    if depth == _DEEPEST_FOLDER:
        return nodes
    groups: dict[str | _Node, list[_Node]] = {}
    for node in nodes:
        slash = node.name.find("/", len(prefix) + 1, -1)
        groups.setdefault(node if slash < 0 else node.name[: slash + 1], []).append(node)
    grouped = []
    for path, members in groups.items():
        if isinstance(path, str) and len(members) > 1:
            members = _in_folders(members, path, depth + 1)
            if len(members) > 1:
                members = [_Node("folder", path, children=members)]
        grouped += members
    return grouped


def _parents(root: _Node) -> dict[_Node, _Node | None]:
    """Every node with its parent, depth first. It does not recurse, since depth has no limit."""
    parents: dict[_Node, _Node | None] = {}
    waiting: list[tuple[_Node, _Node | None]] = [(root, None)]
    while waiting:
        node, parent = waiting.pop()
        parents[node] = parent
        waiting += [(child, node) for child in reversed(node.children)]
    return parents


def _describe(node: _Node, parent: _Node | None) -> Document:
    """Each figure is a pair: the number to sort by, and the text to show."""
    figures = {"branch": (round(node.branch, 9), str(Share(node.branch)))}
    if node.figures.get("share") is not None:
        figures["share"] = (round(node.share, 9), str(Share(node.share)))
    if "count" in node.figures:
        figures["count"] = (node.figures["count"], f"{node.figures['count']:,}")
    for key in _TIMES:
        nanoseconds = node.figures.get(f"{key}_ns")
        if nanoseconds is not None:
            figures[key] = (nanoseconds, format_duration(nanoseconds))
    backend = node.figures.get("backend")
    return {
        "kind": node.kind,
        "name": printable(node.name),
        "label": printable(_label(node.name, parent.name if parent else "")),
        "type": printable(node.figures.get("type") or ""),
        "backend": printable(backend or ""),
        "launch": is_launch_time(backend),
        "figures": figures,
    }


def _label(name: str, parent: str) -> str:
    """A name without its parent's: `conv` for `block.conv` in `block`. A number keeps its word."""
    stem = parent.removesuffix("/")
    if not stem or not name.startswith((f"{stem}.", f"{stem}/")):
        return name
    label = name[len(stem) + 1 :]
    if label.isdecimal() and name[len(stem)] == ".":
        return f"{stem.rpartition('.')[2]}.{label}"
    return label or name


def _coloured_types(network: Document) -> list[str]:
    """The types that do the most work. Containers stay grey, so that colour means work."""
    total_ns: Counter[str] = Counter()
    for layer in network["layers"]:
        total_ns[layer["type"]] += layer["total_ns"]
    working = [
        printable(item["type"])
        for item in network["types"]
        if item["type"] and item["self_ns"] >= _LEAST_OWN_PART * total_ns[item["type"]]
    ]
    return working[:_COLOURS]
