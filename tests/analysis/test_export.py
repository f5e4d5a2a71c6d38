import csv
import subprocess
import sys

import duckdb
import pytest

from protocol.extension import RuntimeInfo
from tests.processes import CLI, cli
from tests.recorded import EXPECTED, RECORDINGS
from tests.reports import inference_count, networks, report_of
from tests.scripts import Script, Span, daemon_stream
from tests.synthetic import write_inferences
from tests.timelines import Loop
from tests.viewers import perfetto

HOSTILE = ['=HYPERLINK("x")', "<script>document.title='ran'</script>", "[bold]red[/]\x1b[2J\x07", "-1+1", "слой 🎉"]


@pytest.fixture
def hostile(home):
    return write_inferences(home / "hostile", [[(name, 1000) for name in HOSTILE]] * 5, HOSTILE[1], HOSTILE[2])


def layer_totals(report):
    return sorted(
        (row["name"], row["count"], row["total_ns"]) for network in networks(report) for row in network["layers"]
    )


@pytest.mark.parametrize("name", ["conv-late.pipe", "two-threads.pipe", "lossy.pipe"])
def test_perfetto_sees_the_reports_counts_and_durations(name):
    report = report_of(RECORDINGS / name)
    total = sum(network["inferences"]["total_ns"] for network in networks(report))
    with perfetto(RECORDINGS / name) as query:
        slices = (
            "from slice s join thread_track t on s.track_id = t.id join thread using (utid) join process using (upid)"
        )
        layers = query(
            f"select s.name, count() n, sum(dur) d {slices} where category = 'layer' and depth = 1 group by 1"
        )
        assert sorted(layers) == layer_totals(report)
        whole = query(f"select pid, count() n, sum(dur) d {slices} where category = 'inference' and depth = 0")
        assert whole == [(EXPECTED[name]["pid"], inference_count(report), total)]
        assert query("select count(distinct track_id) n from slice where category = 'layer'") == [
            (len(networks(report)),)
        ]
        assert query("select count() n from slice where name = 'gap'") == [
            (sum(x["places"] for x in report["losses"]),)
        ]


def test_programs_that_are_each_pid_1_stay_apart_in_perfetto(home):
    """The third runtime is in the first one's process, and on its thread."""
    timelines = {}
    for number, (process, key) in enumerate([("camera", 11), ("radar", 22), ("camera", 11)], 1):
        script = Script()
        script.run(Span(f"net{number}", 1000 + number, 2000 + number, thread=1))
        timelines[RuntimeInfo(number, 1, f"runtime{number}", process, process_key=key)] = script.timeline()
    (home / "file").write_bytes(daemon_stream(timelines))
    with perfetto("file") as query:
        slices = query(
            "select s.name, p.name process, dur, utid from slice s join thread_track t on s.track_id = t.id "
            "join thread using (utid) join process p using (upid) order by 1"
        )
    names = [("net1", "camera", 1000), ("net2", "radar (pid 1)", 1000), ("net3", "camera", 1000)]
    assert [row[:3] for row in slices] == names
    assert slices[0][3] == slices[2][3] != slices[1][3]


def test_perfetto_has_counter_tracks_with_units():
    [summary] = [c for c in report_of(RECORDINGS / "rich-directory.pipe")["counters"] if c["name"] == "Temperature"]
    with perfetto(RECORDINGS / "rich-directory.pipe") as query:
        tracks = "from counter c join counter_track t on c.track_id = t.id"
        [(name, count, peak)] = query(f"select name, count() n, max(value) v {tracks} where name like '%Temperature%'")
        assert (name, count, peak) == ("Demo_NPU: Temperature [npu0] (degC)", summary["samples"], summary["max"])
        assert query(f"select count(distinct name) n {tracks} where name like '%Active cycles%(cycles/s)'") == [(4,)]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_flat_exports_add_up_to_the_report(name):
    cli("export", RECORDINGS / "two-threads.pipe", "-o", name)
    layers = duckdb.sql(f"select name, count(*), sum(duration_ns) from '{name}' where kind = 'layer' group by name")
    assert sorted(layers.fetchall()) == layer_totals(report_of(RECORDINGS / "two-threads.pipe"))
    assert duckdb.sql(f"select sum(value) from '{name}' where name = 'Inferences run'").fetchall() == [(30,)]


def test_names_are_no_formulas_in_csv(hostile, home):
    cli("export", hostile, "-o", "out.csv")
    with (home / "out.csv").open(encoding="utf-8", newline="") as file:
        names = {row["name"] for row in csv.DictReader(file) if row["kind"] == "layer"}
    assert names == {f"'{name}" if name[0] in "=-" else name for name in HOSTILE}


@pytest.mark.parametrize("command", ["report", "dump", "diff"])
def test_names_are_no_markup_or_escape_codes_in_the_terminal(hostile, command):
    output = cli(command, *[hostile] * (2 if command == "diff" else 1)).stdout
    assert r"[bold]red[/]\x1b[2J\x07" in output
    assert "слой 🎉" in output
    assert "\x1b" not in output


def test_an_export_does_not_overwrite_or_leave_half_a_file(home):
    (home / "out").write_text("mine")
    assert "--force" in cli("export", RECORDINGS / "conv.pipe", "-o", "out", status=1).stderr
    cli("export", __file__, "-o", "out", "--force", status=1)
    assert [(path.name, path.read_text()) for path in home.iterdir()] == [("out", "mine")]


@pytest.mark.parametrize("command", [["report"], ["export", "-o", "/dev/null"]], ids=lambda command: command[0])
def test_memory_does_not_grow_with_the_capture(home, command):
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    peaks = []
    for count in (10_000, 50_000):
        loop = Loop()
        (home / "file").write_bytes(loop.opening + loop.directory + loop.structure + loop.inferences(count))
        output = subprocess.check_output([sys.executable, "-c", measure, *CLI, *command, "file"], text=True)
        peaks.append(int(output.splitlines()[-1]) << 10)
    assert peaks[1] - peaks[0] < (home / "file").stat().st_size / 6
