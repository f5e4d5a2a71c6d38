"""A comparison's Markdown, as GitHub's own parser reads it."""

import re
from xml.etree import ElementTree

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options
from hypothesis import given
from hypothesis import strategies as st

from profiling_daemon.escapes import printable
from profiling_daemon.exports import markdown
from profiling_daemon.exports.comparison_markdown import render
from profiling_daemon.exports.grid import Grid, text_columns
from tests.comparisons import comparison, run_of

PIECES = [
    *"|\\`*_~$<>[]()!#@&:.,-+=' \n\u202e",
    *["a", "1", "1.", "```", "@team", "#12", "GH-12", ":tada:", "&amp;", "www.example.com", "https://example.com"],
    *["a@example.com", "<img src=x>", "</details>", "<!--", "[a](b)", "[x] ", "[^1]", "**a**", "---", "слой"],
]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).filter(str.strip)
# GitHub finds these in the parser's output, outside code.
REFERENCE = re.compile(r"[@#$]|GH-\d|:\w+:")


def parsed(text):
    """Raw HTML is let through, so that any of it shows."""
    options = Options.CMARK_OPT_UNSAFE | Options.CMARK_OPT_FOOTNOTES
    return ElementTree.fromstring(f"<body>{cmarkgfm.github_flavored_markdown_to_html(text, options)}</body>")


def text_of(element):
    return "".join(element.itertext())


def prose(tree):
    return " ".join((each.text or "") * (each.tag != "code") + " " + (each.tail or "") for each in tree.iter())


def rows(table):
    return [[text_of(cell).replace("\xa0", " ") for cell in row] for row in table.iter("tr")]


@given(NAMES)
def test_a_name_in_a_table_stays_text(name):
    grid = Grid(text_columns("Layer", "Verdict"), [{"Layer": name, "Verdict": "slower"}])
    tree = parsed("\n".join(markdown.table(grid)))
    assert rows(tree) == [["Layer", "Verdict"], [printable(name), "slower"]]
    assert [each.tag for each in tree.find(".//tbody/tr").iter()] == ["tr", "td", "code", "td"]


@given(NAMES)
def test_a_name_in_a_sentence_stays_text(name):
    sentence = f"{name}: layer {name} grew."
    tree = parsed(f"- {markdown.sentence(sentence)}")
    assert [each.tag for each in tree.iter() if each.tag != "code"] == ["body", "ul", "li"]
    assert text_of(tree).split() == printable(sentence).split()
    assert not REFERENCE.search(prose(tree))


def test_our_own_words_are_left_as_they_are():
    sentence = "The tail moved. detect: p99 went from 1,200 µs to 3 ms (+150.0%). `--on p99` and `compare` help."
    assert markdown.sentence(sentence) == sentence


def test_the_verdict_comes_first_and_the_layers_are_folded(home):
    quiet = {f"quiet{k}": 0.01 for k in range(100)}
    result = comparison([run_of(home, {"conv": 2, **quiet})] * 8, [run_of(home, {"conv": 4, **quiet})] * 8)
    text = render(result)
    tree = parsed(text)
    assert len(text.splitlines()) < 40
    assert text_of(tree[0]) == "❌ REGRESSION: p50 grew by more than 10%."
    assert "net, layer conv: p50 went from 2 ms to 4 ms (+100.0%)." in text_of(tree[1])
    assert rows(tree.find("table"))[1][:3] == ["p50", "3.01 ms", "5.01 ms"]
    layers = rows(tree.findall("details/table")[-1])
    assert layers[1][:4] + layers[1][-1:] == ["conv", "2 ms", "4 ms", "+100.0%", "REGRESSION"]
    assert layers[-1][0] == "(96 more layers)"


def test_no_name_anywhere_becomes_markup(home):
    name = "@team <img src=x> [a](b) | `\n# #12"
    old, new = (run_of(home, {name: milliseconds}, network=name, process=name) for milliseconds in (2, 4))
    result = comparison([old], [new], names=(name, name), warnings=[name])
    result["notes"].append(name)
    tree = parsed(render(result))
    assert not {"img", "a", "h1"} & {each.tag for each in tree.iter()}
    assert not REFERENCE.search(prose(tree))
    assert f"Warning: {printable(name)}" in text_of(tree)


@pytest.mark.parametrize(("top", "is_cut"), [(None, False), (0, True)])
def test_it_fits_a_comment(home, top, is_cut):
    names = [f"{k}{'🎉' * 300}" for k in range(100)]
    old, new = (run_of(home, dict.fromkeys(names, milliseconds), inferences=5) for milliseconds in (1, 9))
    text = render(comparison([old], [new], warnings=["@ " * 5000] * 500), top)
    assert len(text.encode()) < 65_536
    assert "And 490 more warnings" in text
    assert text_of(parsed(text)[-1]).startswith("The rest is cut") == is_cut
