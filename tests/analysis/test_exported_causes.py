"""Evidence and causes, in Perfetto and in the tables."""

import subprocess

import duckdb
import pytest

from profiling_daemon import load
from profiling_daemon.cli.export import export
from protocol.extension import RuntimeInfo
from protocol.vocabulary import COLLECTION, Evidence
from tests.docs import example
from tests.processes import CLI
from tests.scripts import Script, daemon_stream
from tests.spikes import MS, PERIOD_NS, inference, spiky
from tests.viewers import open_trace

PAGE = "docs/captures.md"


@pytest.fixture
def capture(home):
    """Two runtimes whose inferences have the same ids. Only the first has spikes."""
    script = spiky(cause="mine", slow="also mine")
    script.entity(COLLECTION, 4 * 10**9 + 3 * MS, 4 * 10**9 + 23 * MS)
    steady = Script()
    for number in range(40):
        steady.run(inference(10**9 + number * PERIOD_NS, network="calm", id="", cause="", slow=""))
    timelines = {RuntimeInfo(1, 1, "a", "a"): script.timeline(), RuntimeInfo(2, 2, "b", "b"): steady.timeline()}
    (home / "spiky").write_bytes(daemon_stream(timelines))
    return home / "spiky"


def test_perfetto_has_evidence_causes_and_a_track_of_collections(capture, home):
    export(capture, home / "trace", "perfetto", False)
    with open_trace(home / "trace") as query:
        assert query(example(PAGE, "sql", "debug.slow")) == [
            ("net", 3 * 10**9, 35 * MS, "waiting for a core 30 ms"),
            ("net", 4 * 10**9, 25 * MS, "garbage collection 20 ms"),
        ]
        arguments = dict(
            query("select key, display_value from args join slice using (arg_set_id) where dur = 35000000")
        )
        expected = {"slow.cause": "cpu_wait", "slow.cpu_wait_ns": "30000000", "slow.estimated": "0"}
        expected |= {"evidence.cpu_ns": "5000000", "evidence.gc_ns": "0", "cause": "mine", "slow": "also mine"}
        assert {name: arguments[f"debug.{name}"] for name in expected} == expected
        assert "debug.evidence.minor_faults" not in arguments
        collections = query(
            "select t.name, dur, extract_arg(arg_set_id, 'debug.thread id') thread "
            "from slice s join process_track t on s.track_id = t.id"
        )
        assert collections == [(COLLECTION, 20 * MS, 7)]


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_the_tables_have_evidence_and_causes(capture, home, format):
    export(capture, home / f"first.{format}", format, False)
    ranking = example(PAGE, "sql", "cause_ns").replace("first.parquet", f"first.{format}")
    assert duckdb.sql(ranking).fetchall() == [("net", "cpu_wait", 1, 30), ("net", "garbage_collection", 1, 20)]
    evidence = "select kind, count(*), sum(cpu_wait_ns), sum(gc_ns), count(minor_faults)"
    found = duckdb.sql(f"{evidence} from 'first.{format}' where cpu_ns is not null group by kind").fetchall()
    assert found == [("inference", 80, 30 * MS, 20 * MS, 0)]


def test_a_loaded_table_agrees_with_the_report(capture):
    loaded = load(capture, from_="2.5s")
    table = loaded.table()
    assert table.keys() >= set(Evidence)
    [item] = loaded.report["runtimes"][0]["networks"][0]["slowest"]
    [row] = table["excess_ns"].nonzero()[0]
    for key in ("start_ns", "cause", "excess_ns", "estimated"):
        assert table[key][row] == item[key]


def test_a_pipe_is_exported_with_evidence_and_says_why_it_has_no_causes(capture):
    command = [*CLI, "export", "/dev/stdin", "-o", "out.csv"]
    result = subprocess.run(command, input=capture.read_bytes(), capture_output=True, check=True)
    assert b"a pipe allows one" in result.stderr
    assert duckdb.sql("select count(cause), count(cpu_ns) from 'out.csv'").fetchall() == [(0, 80)]
