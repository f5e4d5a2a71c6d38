"""Types, parents and attributes, from the model to each view."""

import csv
import re

import duckdb
import pytest

from profiling_daemon.analysis.model import (
    Attribute,
    Executions,
    Layer,
    Network,
    RuntimeEnd,
    SingleExecution,
    ValueType,
)
from profiling_daemon.analysis.report import document
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.exports import columns, table
from profiling_daemon.exports.trace import write_perfetto
from protocol.extension import RuntimeInfo
from tests.docs import example
from tests.processes import ROOT
from tests.reports import networks
from tests.viewers import open_trace

PAGE = "docs/captures.md"
RUNTIME = RuntimeInfo(1, 42, "app_42", "app")
NETWORK = Network("1", "detector")
BLOCK = Layer(NETWORK, "block", "Sequential", "Npu")
CONV = Layer(NETWORK, "conv", "Conv2d", "Npu", parent=BLOCK)
BEYOND_FLOATS = 2**63 - 2
RELEASED_COLUMNS = (
    "kind runtime pid process network name backend id parent_id thread start_ns unix_ns duration_ns self_ns "
    "category device core value rate units"
)


def text(name):
    return Attribute(name, ValueType.TEXT)


def number(name):
    return Attribute(name, ValueType.NUMBER)


def findings(*requests, of_conv=None):
    """An inference for each request's attributes, each slower than the one before."""
    executions = []
    for index, attributes in enumerate(requests):
        start = 1000 * (index + 1)
        inference, block, conv = range(3 * index, 3 * index + 3)
        executions += [
            SingleExecution(CONV, conv, start + 20, 50, 50, block, attributes=of_conv or {}),
            SingleExecution(BLOCK, block, start + 10, 80, 30, inference),
            SingleExecution(NETWORK, inference, start, 100 + index, 20 + index, attributes=attributes),
        ]
    return [RUNTIME, Executions.from_list(RUNTIME, executions), RuntimeEnd(RUNTIME)]


def written(path, found):
    write = {".csv": table.write_csv, ".parquet": table.write_parquet, ".pftrace": write_perfetto}[path.suffix]
    with path.open("wb") as file:
        write(found, file)
    return path


def csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_report_has_each_layers_type_and_parent():
    [network] = networks(document(Summary(findings({text("id"): "a"}))))
    layers = [(layer["name"], layer["type"], layer["parent"]) for layer in network["layers"]]
    assert layers == [("block", "Sequential", None), ("conv", "Conv2d", "block")]


def test_attributes_are_arguments_in_perfetto(home):
    first = {text("id"): "слой 🎉", number("tokens"): BEYOND_FLOATS, Attribute("queued", ValueType.TIME): 7}
    second = {text("id"): "", number("tokens"): -1}
    # Perfetto reads dots and brackets in a name as a path, and keeps one argument of a name.
    third = {number(name): index for index, name in enumerate(["a.b", "a_b", "a[0]", "a", "", "t (ns)"])}
    third[Attribute("t", ValueType.TIME)] = 6
    trace = written(home / "out.pftrace", findings(first, second, third, of_conv={text("type"): "mine"}))
    with open_trace(trace) as query:
        rows = query("select ts, key, int_value, string_value from slice join args using (arg_set_id)")

    def arguments(start):
        ours = [row for row in rows if row[0] == start and row[1].startswith("debug.")]
        return {key.removeprefix("debug."): whole if string is None else string for _, key, whole, string in ours}

    assert arguments(1000) == {"id": "слой 🎉", "tokens": BEYOND_FLOATS, "queued (ns)": 7}
    assert arguments(2000) == {"id": "", "tokens": -1}
    assert sorted(arguments(3000).values()) == list(range(7)), arguments(3000)
    assert arguments(1020) == {"backend": "Npu", "type": "Conv2d", "type (attribute)": "mine"}


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_attributes_are_rows_in_the_tables(home, name):
    request = {text("id"): "a41", number("tokens"): BEYOND_FLOATS, Attribute("queued", ValueType.TIME): 7}
    written(home / name, findings({}, request, of_conv={Attribute("cpu", ValueType.TIME, measured=True): 9}))
    values = f"select kind, name, parent_id, type, text, number, duration_ns from '{name}' where id is null"
    assert duckdb.sql(f"{values} order by name, parent_id").fetchall() == [
        ("measurement", "cpu", 2, "Conv2d", None, None, 9),
        ("measurement", "cpu", 5, "Conv2d", None, None, 9),
        ("attribute", "id", 3, None, "a41", None, None),
        ("attribute", "queued", 3, None, None, None, 7),
        ("attribute", "tokens", 3, None, None, BEYOND_FLOATS, None),
    ]


def test_attributes_are_no_formulas_in_csv(home):
    request = {text("=name"): "=1+1", text("lines"): 'a,"b"\r\nc', text("padded"): " @x", number("below"): -1}
    rows = csv_rows(written(home / "out.csv", findings(request)))
    cells = {row["name"]: row["text"] or row["number"] for row in rows if row["kind"] == "attribute"}
    assert cells == {"'=name": "'=1+1", "lines": 'a,"b"\r\nc', "padded": "' @x", "below": "-1"}


def test_the_manuals_query_finds_the_slowest_requests(home):
    written(home / "first.parquet", findings({text("id"): "quick"}, {text("id"): "slow", text("user"): "b"}))
    assert duckdb.sql(example(PAGE, "sql", "attribute")).fetchall() == [("slow", 101), ("quick", 100)]


def test_the_manuals_new_column_works(home, monkeypatch):
    column = eval(example(PAGE, "python"), vars(columns))
    monkeypatch.setattr(table, "COLUMNS", (*columns.COLUMNS, column))
    found = findings({text("id"): "a"})
    for name in ("out.csv", "out.parquet"):
        written(home / name, found)
        ends = duckdb.sql(f"select name, end_ns from '{name}' order by name").fetchall()
        assert ends == [("block", 1090), ("conv", 1070), ("detector", 1100), ("id", None)]


def test_the_manual_describes_every_column_and_the_released_ones_come_first():
    names = [column.name for column in columns.COLUMNS]
    _, _, section = (ROOT / PAGE).read_text().partition("### CSV and Parquet")
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert re.findall(r"`(\w+)`", " ".join(first_cells)) == names
    assert " ".join(names).startswith(RELEASED_COLUMNS)
