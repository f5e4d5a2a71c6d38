"""The report's steady figures, its types, and latency split by an attribute."""

import random
import tracemalloc

import numpy as np
import pytest

from profiling_daemon.analysis.model import Attribute, Executions, Network, SingleExecution, ValueType
from profiling_daemon.analysis.report import document
from profiling_daemon.analysis.statistics import Distribution
from profiling_daemon.analysis.summary import Summary
from protocol.extension import RuntimeInfo
from tests.reports import networks

APP = RuntimeInfo(1, 42, "app_42", "app", timeline=True)


def findings(runs, name, batch_size):
    """`runs` gives each inference's value, or None, and its duration."""
    network = Network("1", "net")
    yield APP
    for first in range(0, len(runs), batch_size):
        rows = []
        for number, (value, duration) in enumerate(runs[first : first + batch_size], first):
            kind = ValueType.TEXT if isinstance(value, str) else ValueType.NUMBER
            attributes = {} if value is None else {Attribute(name, kind): value}
            rows.append(SingleExecution(network, number, number * 10**6, duration, duration, attributes=attributes))
        yield Executions.from_list(APP, rows, first)


def split(runs, group_by=None, batch_size=1000):
    [network] = networks(document(Summary(findings(runs, group_by or "input_shapes", batch_size), group_by)))
    return network


def rows(network):
    return [(group["label"], group["count"], group["total_ns"]) for group in network["groups"]]


def test_steady_figures_leave_out_the_earliest_inference_even_if_it_comes_last():
    info, *batches = findings([(None, 900), (None, 10), (None, 30), (None, 20)], "", batch_size=2)
    [network] = networks(document(Summary([info, *reversed(batches)])))
    inferences = network["inferences"]
    assert (inferences["count"], inferences["first_ns"], inferences["max_ns"]) == (4, 900, 900)
    assert inferences["steady"].items() >= {"count": 3, "total_ns": 60, "p50_ns": 20, "max_ns": 30}.items()


def test_every_inference_is_in_one_group_whatever_its_type():
    network = split([("hit", 1), ("miss", 50), (None, 7), ("hit", 2), (-3, 4), (8, 5)], "cache")
    assert network["group_by"] == "cache"
    assert rows(network) == [("-3", 1, 4), ("8", 1, 5), ("miss", 1, 50), ("hit", 2, 3), ("(not set)", 1, 7)]
    assert [group["value"] for group in network["groups"]] == [-3, 8, "miss", "hit", None]


@pytest.mark.parametrize(("low", "high"), [(1, 4096), (1000, 1100), (-50, 50), (2**62, 2**63 - 1)])
def test_many_numbers_become_ranges_with_exact_figures(low, high):
    choose = random.Random(1)
    runs = [(choose.randint(low, high), choose.randint(1, 999)) for _ in range(400)]
    groups = split(runs, "tokens")["groups"]
    assert 5 <= len(groups) <= 16
    assert sum(group["count"] for group in groups) == len(runs)
    for group in groups:
        inside = sorted(duration for value, duration in runs if group["low"] <= value <= group["high"])
        assert (group["total_ns"], group["p50_ns"]) == (sum(inside), inside[(len(inside) - 1) // 2])
    assert split(runs, "tokens", batch_size=7)["groups"] == groups


def test_request_ids_take_no_memory_and_share_a_row():
    def kept_bytes(count):
        runs = [(f"{number:0100}", 5) for number in range(count)]
        tracemalloc.start()
        summary = Summary(findings(runs, "id", 500), "id")
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert rows(networks(document(summary))[0])[64:] == [("(other values)", count - 64, 5 * (count - 64))]
        return size

    # Only the latencies grow, by 8 bytes in each of three distributions, until those round them.
    assert kept_bytes(6000) - kept_bytes(1000) < 5000 * 50


def test_prefill_and_decode_are_split_unasked_though_the_mask_grows():
    runs = []
    for prompt in (100, 120, 140):
        runs.append((f"1x{prompt}, 1x{prompt}", 500))
        runs += [(f"1x1, 1x{prompt + token}", 10) for token in range(1, 21)]
    network = split(runs)
    assert network["group_by"] == "input_shapes"
    assert rows(network) == [("1x100-140, 1x100-140", 3, 1500), ("1x1, 1x101-160", 60, 600)]
    assert split(runs, batch_size=5)["groups"] == network["groups"]


@pytest.mark.parametrize("shapes", [["1x3x8x8"], ["1x60", "1x64", "1x130"], ["1x8", "any text", "²x3"], [None]])
def test_similar_shapes_are_not_split(shapes):
    network = split([(shape, 5) for shape in shapes * 3])
    assert (network["group_by"], network["groups"]) == (None, [])


def test_merging_rounded_distributions_equals_adding_their_values():
    values = np.random.default_rng(1).lognormal(13, 1, 150_000).astype(np.int64)
    whole, small, large = Distribution(), Distribution(), Distribution()
    whole.add(values), small.add(values[:100]), large.add(values[100:])
    small.merge(large)
    assert (small.count, small.total) == (whole.count, whole.total)
    assert [small.percentile(k) for k in (0, 50, 99, 100)] == [whole.percentile(k) for k in (0, 50, 99, 100)]
