"""`profiling_daemon.load` gives what the commands give."""

import json
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from profiling_daemon import CaptureError, load
from profiling_daemon.cli.app import app
from profiling_daemon.errors import ProfilingError
from tests.docs import example
from tests.recorded import RECORDINGS
from tests.synthetic import write_inferences


def command(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize(
    ("name", "keywords", "options"),
    [
        ("version-1.capture", {}, []),
        ("lossy.pipe", {"skip": 2, "from_": "1ms"}, ["--skip", "2", "--from", "1ms"]),
        ("handshake.pipe", {}, []),
    ],
)
def test_the_report_and_the_table_are_those_of_the_commands(name, keywords, options):
    path = RECORDINGS / name
    capture = load(str(path), **keywords)
    assert repr(capture.report) == repr(json.loads(command("report", path, "--json", *options)))

    command("export", path, "-o", "all.parquet", *options)
    exported = pyarrow.parquet.read_table("all.parquet")
    table = capture.table()
    assert list(table) == exported.column_names
    for column, cells in table.items():
        plain = np.ma.masked_invalid(cells) if cells.dtype == float else cells
        assert plain.tolist() == exported[column].to_pylist()
    assert [table[column].dtype for column in ("kind", "unix_ns", "value")] == [object, np.int64, float]


@pytest.mark.parametrize("time", ["2.5ms", 0.0025, timedelta(microseconds=2500)])
def test_a_time_may_be_a_text_seconds_or_a_timedelta(home, time):
    path = write_inferences(home / "five", [[("conv", 10**6)]] * 5)
    assert load(path, to=time).report["selection"]["inferences"] == 3


def test_what_is_wrong_is_raised_at_once(home):
    with pytest.raises(CaptureError, match="No such file"):
        load("missing")
    for keywords in ({"skip": -1}, {"from_": 2, "to": 1}, {"from_": -1}, {"to": "soon"}):
        with pytest.raises(ValueError, match=r"skip|start"):
            load(RECORDINGS / "conv.pipe", **keywords)
    with pytest.raises(ProfilingError, match="has the attribute 'tokens'"):
        load(RECORDINGS / "conv.pipe", group_by="tokens")


def test_the_manuals_example(home, capsys):
    write_inferences(home / "first.capture", [[("conv", time)] for time in (9000, 8000, 100, 200, 300)])
    exec(example("docs/python.md", "python", "profiling_daemon.load("))
    assert capsys.readouterr().out == "net 300\n3 400\n"


def test_without_numpy_it_can_be_imported_and_says_what_it_needs():
    source = """
import sys
sys.modules["numpy"] = None
from profiling_daemon import Capture, ProfilingError, load
try:
    load("first.capture")
except ProfilingError as error:
    print(error)
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True).startswith("`load` needs numpy")
