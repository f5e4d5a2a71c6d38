"""A comparison as Markdown, for a pull request or a job summary. The verdict comes first."""

from collections.abc import Iterator

from profiling_daemon.analysis.report import Document
from profiling_daemon.exports import comparison_grids, comparison_text, markdown
from profiling_daemon.exports.grid import first
from profiling_daemon.quantities import plural

_MAX_BYTES = 60_000  # GitHub refuses a comment of more than 65,536 characters
_MOST_MESSAGES = 10
_SIGNS = {"regression": "❌ ", "unjudged": "❌ ", "inconclusive": "⚠️ ", "passed": "✅ "}
_FOLD = "<details><summary>Types and layers</summary>"
_END_OF_FOLD = "</details>"
_CUT = "**The rest is cut, to fit a comment.** `--html` and `--json` have everything."


def render(result: Document, top: int | None = None) -> str:
    """It ends in an empty line, so that a second one can be appended to the same file."""
    lines: list[str] = []
    size = 0
    for line in _lines(result, top):
        size += len(line.encode()) + 1
        if size > _MAX_BYTES:
            if lines.count(_FOLD) > lines.count(_END_OF_FOLD):
                lines += ["", _END_OF_FOLD]
            lines += ["", _CUT, ""]
            break
        lines.append(line)
    return "\n".join(lines) + "\n"


def _lines(result: Document, top: int | None) -> Iterator[str]:
    for block in _blocks(result, top):
        if block:
            yield from block
            yield ""


def _blocks(result: Document, top: int | None) -> Iterator[list[str]]:
    """The lines of each heading, paragraph, list and table."""
    yield [f"### {_SIGNS.get(result['verdict'], '')}{comparison_text.headline(result)}"]
    yield [f"- {markdown.sentence(finding)}" for finding in comparison_text.findings(result)]
    yield _messages(result["warnings"], "warning")

    old = markdown.code(result["old"]["name"])
    new = markdown.code(result["new"]["name"])
    yield [f"Old: {old}. New: {new}. {comparison_text.basis(result)}"]

    shown, rest = comparison_grids.shown_networks(result, top)
    for network in shown:
        yield from _network(network, result, top)
    if rest:
        yield [f"And {plural(len(rest), 'more network')}. `--top 0` shows all."]
    yield _messages(result["notes"], "note")


def _network(network: Document, result: Document, top: int | None) -> Iterator[list[str]]:
    yield [f"#### {markdown.code(comparison_text.heading(network))}"]
    yield [markdown.sentence(" ".join(comparison_text.remarks(network, result)))]
    yield markdown.table(comparison_grids.inference_grid(network, result), has_names=False)
    types = markdown.table(comparison_grids.type_grid(network, result, top))
    layers = markdown.table(comparison_grids.layer_grid(network, result, top))
    if types or layers:
        yield from ([_FOLD], types, layers, [_END_OF_FOLD])


def _messages(messages: list[str], noun: str) -> list[str]:
    """A quoted list."""
    shown, rest = first(messages, _MOST_MESSAGES)
    lines = [f"> - **{noun.capitalize()}:** {markdown.sentence(message)}" for message in shown]
    if rest:
        lines.append(f"> - And {plural(len(rest), f'more {noun}')}, which the job's log has.")
    return lines
