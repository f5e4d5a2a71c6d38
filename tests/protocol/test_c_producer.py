"""The manual's rules are enough for a producer in C."""

import csv
import shutil
import subprocess

import pytest

from tests.processes import ROOT, cli, require
from tests.reports import inference_count, layer_counts, networks, record, stop
from tests.waiting import TIMEOUT

REQUESTS = [f"request-{number}" for number in range(20)]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    require(shutil.which("cc"), "no C compiler is installed")
    path = tmp_path_factory.mktemp("producer") / "producer"
    subprocess.run(["cc", "-Wall", "-Werror", ROOT / "examples/producer/producer.c", "-o", path], check=True)
    return path


def test_an_early_and_a_late_client_read_the_same_network(program, daemon, processes, home):
    early = record(processes, name="early")
    producer = processes.start([program, home / "runtimes"], stdin=subprocess.PIPE)
    daemon.runtimes(1, timeline="application")
    late = record(processes, name="late")
    producer.communicate("".join(f"{text}\n" for text in REQUESTS), TIMEOUT)
    assert producer.returncode == 0, producer.err()
    daemon.runtimes(0)
    for recorder in (early, late):
        report = stop(recorder)
        [network] = networks(report)
        assert report["complete"]
        assert network["name"] == "detector"
        assert inference_count(report) == 20
        assert layer_counts(report) == {"block": 20, "conv": 20}
        layers = {layer["name"]: (layer["type"], layer["parent"]) for layer in network["layers"]}
        assert layers == {"block": ("Sequential", None), "conv": ("Conv2d", "block")}

        cli("export", recorder.path, "-o", f"{recorder.path}.csv")
        rows = list(csv.DictReader(recorder.path.with_suffix(".csv").read_text().splitlines()))
        attributes = {row["id"]: {} for row in rows if row["kind"] == "inference"}
        for row in rows:
            if row["kind"] == "attribute":
                attributes[row["parent_id"]][row["name"]] = row["text"] or int(row["number"])
        assert list(attributes.values()) == [{"request": text, "length": len(text)} for text in REQUESTS]
