"""`report --budget`: a limit passes only if the capture shows that it is kept."""

import json

import pytest

from profiling_daemon import Execution
from profiling_daemon.analysis.budgets import Budget, check
from profiling_daemon.cli.budgets import show_budgets
from tests.processes import cli
from tests.reports import report_of
from tests.synthetic import write_executions

MS = 10**6
STEADY = [900] + [10] * 196 + [20, 30, 40, 50]  # after a cold first: p50 10, mean 10.5, p99 30, max 50


def capture(path, **milliseconds):
    """Each network's latencies, under its name."""
    now, executions = 10**9, []
    for name, latencies in milliseconds.items():
        for latency in latencies:
            executions.append(Execution(name, now, now := now + latency * MS, 7))
    return write_executions(path, executions)


def results(report, *budgets):
    return check(report, [Budget.parse(budget) for budget in budgets])


def statuses(report, *budgets):
    return [result["status"] for result in results(report, *budgets)]


@pytest.mark.parametrize(("statistic", "ms"), [("p50", 10), ("mean", 10.5), ("p99", 30), ("max", 50)])
def test_a_limit_is_held_against_the_latency_after_the_first(home, statistic, ms):
    report = report_of(capture(home / "c", net=STEADY))
    met, broken = results(report, f"{statistic}={ms}ms", f"{statistic}={ms - 0.001}ms")
    assert (met["status"], met["measured_ns"], met["count"]) == ("met", ms * MS, 200)
    assert broken["status"] == "broken"
    assert broken["message"].endswith(f"net took {ms} ms, which is 1 µs over.")


@pytest.mark.parametrize(("statistic", "fewest"), [("p50", 5), ("mean", 5), ("p99", 100)])
def test_too_few_inferences_can_break_a_budget_but_not_meet_it(home, statistic, fewest):
    report = report_of(capture(home / "c", few=[10] * (fewest - 1), enough=[10] * fewest))
    assert statuses(report, f"{statistic}=1s") == ["unchecked", "met"]
    assert statuses(report, f"{statistic}=1ms") == ["broken", "broken"]


def test_an_only_inference_counts_though_it_is_cold(home):
    assert statuses(report_of(capture(home / "c", net=[10])), "max=9ms", "max=10ms") == ["broken", "met"]


def test_a_budget_covers_every_network_or_the_one_that_it_names(home):
    report = report_of(capture(home / "c", **{"ns::a=b": [10] * 5, "track": [30] * 5}))
    assert statuses(report, "p50=20ms") == ["met", "broken"]
    assert statuses(report, "ns::a=b:p50=20ms", "track: P50 = 40 ms") == ["met", "met"]
    [typo] = results(report, "trak:p50=1s")
    assert typo["status"] == "unchecked"
    assert typo["message"] == "p50 of 1 s: no network is called 'trak'. The capture has ns::a=b, track."


def test_a_capture_without_inferences_meets_no_budget(home):
    assert statuses(report_of(capture(home / "c")), "max=1h") == ["unchecked"]


def test_a_file_that_was_cut_short_meets_no_budget(home):
    path = capture(home / "c", net=STEADY)
    path.write_bytes(path.read_bytes() + b"\0\0\0")
    assert statuses(report_of(path), "p50=1s", "p50=1ms") == ["unchecked", "broken"]


def test_another_runtimes_loss_matters_unless_a_network_is_named(home):
    report = report_of(capture(home / "c", net=STEADY))
    report["runtimes"].append({**report["runtimes"][0], "name": "other", "networks": []})
    assert statuses(report, "p50=1s") == ["met"]
    report["losses"].append({"runtime": "other"})
    assert statuses(report, "p50=1s") == ["met", "unchecked"]
    assert statuses(report, "net:p50=1s") == ["met"]


def test_a_program_that_is_stuck_in_an_inference_meets_no_budget(home):
    report = report_of(capture(home / "c", net=STEADY))
    [runtime] = report["runtimes"]
    runtime["unfinished"]["inferences"] = 1  # as at the end of any recording of a busy program
    assert statuses(report, "p99=1s") == ["met"]
    runtime["last_inference"]["silent_ns"] = 60_000 * MS
    assert statuses(report, "p99=1s") == ["unchecked"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("50ms", "is not a budget, such as p99=50ms"),
        ("p99<50ms", "is not a budget"),
        (":p99=50ms", "is not a budget"),
        ("p95=50ms", "cannot limit 'p95'. Choose from p50, mean, p99, max"),
        ("p50=5ms,p99=9ms", "Repeat --budget"),
        ("p99=50", "'50' is not a duration"),
        ("p99=0ms", "above zero"),
        ("p99=-1ms", "above zero"),
    ],
)
def test_a_bad_budget_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        Budget.parse(text)


def test_many_networks_do_not_drown_the_broken_one(home, capsys):
    report = report_of(capture(home / "c", **{"slow\x1b": [30]}, **{f"n{k}": [10] for k in range(50)}))
    show_budgets(results(report, "max=20ms"), top=2)
    assert capsys.readouterr().out.splitlines()[2:] == [
        "48 more met budgets, which `report --top 0` lists.",
        r"OVER BUDGET, max of 20 ms: slow\x1b took 30 ms, which is 10 ms over.",
    ]


def test_the_command_exits_by_its_worst_budget(home):
    path = capture(home / "c", net=STEADY, setup=[1])
    met = cli("report", path, "--budget", "net:p99=30ms")
    assert met.stdout.endswith("Within budget, p99 of 30 ms: net took 30 ms after its first inference.\n")

    unchecked = cli("report", path, "--budget", "p99=30ms", status=1)
    assert "NOT CHECKED, p99 of 30 ms: setup has 1 inference, and p99 needs 100." in unchecked.stdout
    assert "NETWORK:p99" in unchecked.stderr

    broken = cli("report", path, "--budget=p99=30ms", "--budget=net:max=45ms", "--json", "--html=page", status=3)
    assert [result["status"] for result in json.loads(broken.stdout)["budgets"]] == ["met", "unchecked", "broken"]
    line = "OVER BUDGET, max of 45 ms: net took 50 ms, which is 5 ms over."
    assert line in broken.stderr
    assert line in (home / "page").read_text()

    assert "'--budget'" in cli("report", path, "--budget", "p99", status=2).stderr
