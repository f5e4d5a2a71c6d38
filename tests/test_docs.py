"""The manual's examples run, and its links and paths lead somewhere."""

import re
import subprocess
import sys

import pytest

import profiling_daemon
from tests.docs import example
from tests.processes import ROOT, cli
from tests.recorded import RECORDINGS
from tests.reports import layer_counts, report_of
from tests.waiting import wait_until

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_profiled_program(processes, home):
    cli("run", "-o", "camera", sys.executable, "-c", example("docs/python.md", "python", "Runtime()"))
    report = report_of(home / "camera")
    assert layer_counts(report) == {"resize": 10}
    assert [counter["last"] for counter in report["counters"] if counter["name"] == "Load"] == [0.25]


def test_the_client(daemon, processes):
    client = processes.python(example("docs/python.md", "python", "connect()"))
    assert re.match(r"Memory used \d+ bytes", wait_until(client.out))


def test_the_protocol_reader():
    command = [sys.executable, "-c", example("docs/protocol.md", "python"), RECORDINGS / "handshake.pipe"]
    assert subprocess.check_output(command, text=True).split()[:2] == ["Metadata", "CounterDirectory"]


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in profiling_daemon.__all__ if f"`{name}" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            assert re.search(rf"^#+ {anchor.replace('-', '.')}$", target.read_text(), re.IGNORECASE | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    """A path starts at the repository or at the package. A bare file name may be the reader's own."""
    paths = re.findall(r"`((?:[\w.]+/)+[\w.-]*)(?:::\w+)?`", page.read_text())
    roots = [ROOT, ROOT / "profiling_daemon"]

    def exists(path):
        return any((root / path).exists() for root in roots)

    ours = [path for path in paths if path.endswith(".py") or exists(path.split("/")[0])]
    assert [path for path in ours if not exists(path) and not path.startswith(".venv/")] == []
