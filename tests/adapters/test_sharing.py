"""The program's runtimes and the adapters: who shares with whom, and for how long."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.adapters.helpers import counted
from tests.adapters.tiny import with_tiny
from tests.reports import layer_counts, networks

PYTHON = Path(sys.executable).name  # a process's name, until it chooses one
INFER = "model.predict(tiny.Batch(1))"
LOAD = "adapters.start(); import tiny; model = tiny.Model()"


def inferences(runtime):
    return {network["name"]: network["inferences"]["count"] for network in runtime["networks"]}


def by_process(report):
    return {runtime["process"]: inferences(runtime) for runtime in report["runtimes"]}


@pytest.fixture
def run(profiled, home):
    return lambda source, **options: profiled(with_tiny(home, source), start=False, **options)


@pytest.mark.parametrize(
    "opening",
    [f"{LOAD}; runtime = Runtime(name='shop')", f"runtime = Runtime(name='shop'); {LOAD}"],
    ids=["adapters first", "program first"],
)
def test_spans_form_one_tree_in_one_runtime_that_outlives_the_programs(run, opening):
    report = run(f"""
        {opening}
        with runtime, runtime.span("request"):
            assert runtime.in_span
            {INFER}
        assert not (runtime.recording or runtime.connected or runtime.in_span)
        with runtime.span("after closing"):
            {INFER}
        runtime.close()
        {INFER}
    """)
    [runtime] = report["runtimes"]
    assert runtime["name"] == f"shop_{runtime['pid']}"
    assert inferences(runtime) == {"request": 1, "Model": 2}
    assert layer_counts(report) == {"Model": 1}
    assert counted(report) == {"Model": 3}
    assert report["losses"] == []


def test_a_late_name_and_timeline_reach_a_runtime_that_is_at_work(run):
    report = run(
        f"""
        import time
        {LOAD}
        first = Runtime()
        while not first.connected:
            time.sleep(0.01)
        {INFER}
        first.close()
        with Runtime(name="shop", timeline=True) as runtime, runtime.span("request"):
            {INFER}
        """,
        timeline=False,
    )
    assert by_process(report) == {"shop": {"request": 1}}
    assert layer_counts(report) == {"Model": 1}
    assert sum(counter["total"] for counter in report["counters"] if counter["name"] == "Model") == 2


def test_another_name_or_address_is_another_runtime(run):
    report = run(f"""
        {LOAD}
        runtimes = [Runtime(name="a"), Runtime(), Runtime(name="b"), Runtime("unix:" + os.getcwd() + "/nobody")]
        for number, runtime in enumerate(runtimes):
            with runtime.span(f"request {{number}}"):
                {INFER}
    """)
    assert by_process(report) == {"a": {"request 0": 1, "request 1": 1, "Model": 2}, "b": {"request 2": 1}}


def test_sharing_takes_no_counter_from_the_program_and_ends_its_backends(run):
    report = run(f"""
        from profiling_daemon import BackendContext
        import gc, weakref

        class Device(BackendContext):
            def register_counters(self, registry): pass
            def activate_counters(self, period_us, counter_ids): pass
            def report_counter_values(self): return []

        {LOAD}
        {INFER}
        with Runtime() as runtime:
            runtime.counter("network_inferences", "Model", units="mine").add(10)
            runtime.counter("shop", "Sold").add(1)
            device = Device()
            runtime.add_backend(device)
            device = weakref.ref(device)
        gc.collect()
        assert device() is None
        with Runtime() as runtime:
            runtime.counter("shop", "Sold").add(2)
        with Runtime() as runtime:
            runtime.counter("shop", "Sold", units="boxes").add(5)
        os._exit(0)  # closing has delivered everything
    """)
    totals = {counter["name"]: counter.get("total") for counter in report["counters"]}
    assert {"Model": 1, "Model #2": 10, "Sold": 3, "Sold #2": 5}.items() <= totals.items()
    assert report["losses"] == []


def test_a_forked_child_is_a_runtime_with_its_own_tree(run):
    report = run(f"""
        {LOAD}
        {INFER}
        if os.fork() == 0:
            with Runtime(name="child") as runtime, runtime.span("request"):
                {INFER}
            {INFER}
            sys.exit()
        os.wait()
        if os.fork() == 0:  # it records nothing, so nobody hears of it
            os._exit(0)
        os.wait()
    """)
    assert by_process(report) == {PYTHON: {"Model": 1}, "child": {"request": 1, "Model": 1}}


@pytest.mark.parametrize("before", ["import tiny", ""], ids=["imported before", "imported after"])
def test_a_runtime_turns_the_adapters_on_until_it_is_closed(run, before):
    report = run(f"""
        {before}
        finders = list(sys.meta_path)
        with Runtime(adapters=True) as runtime:
            import tiny
            model = tiny.Model()
            original = tiny.Model.predict.__wrapped__
            with runtime.span("request"):
                {INFER}
            {INFER}
        {INFER}
        assert tiny.Model.predict is original
        assert sys.meta_path == finders
        assert type(tiny.__loader__).__name__ == type(tiny.__spec__.loader).__name__ == "SourceFileLoader"
    """)
    assert by_process(report) == {PYTHON: {"request": 1, "Model": 1}}
    assert counted(report) == {"Model": 2}


def test_the_newest_runtime_that_asks_has_the_adapters_and_gives_them_back(run):
    report = run(f"""
        {LOAD}
        with Runtime(name="a", adapters=True):
            {INFER}
            with Runtime(name="b", adapters=True):
                {INFER}
                {INFER}
        with Runtime(adapters=True):
            {INFER}
        {INFER}
        assert len(tiny.calls) == 5
    """)
    assert by_process(report) == {"a": {"Model": 1, "Model #2": 2}, "b": {"Model": 2}}


def test_without_a_framework_there_is_no_connection(run):
    assert run("adapters.start()")["runtimes"] == []


def test_a_bad_address_is_told_and_not_raised(run):
    report = run(f"""
        os.environ["PROFILING_DAEMON_RUNTIME_ADDRESS"] = "tls:127.0.0.1:1"
        {LOAD}
        {INFER}
    """)
    assert "frameworks are not profiled: a runtime connects to a unix: or tcp: address" in report["err"]
    assert networks(report) == []


def test_a_late_name_outlasts_the_daemon(daemon, processes, home):
    source = f"{LOAD}; input(); runtime = Runtime(name='shop'); input()"
    program = processes.python(with_tiny(home, source), stdin=subprocess.PIPE)
    [before] = daemon.runtimes(1, name=f"{PYTHON}_{program.pid}")
    print(file=program.stdin, flush=True)
    renamed = {"id": before["id"], "name": f"shop_{program.pid}", "process": "shop"}
    daemon.runtimes(1, **renamed)
    assert len(daemon.restart().runtimes(1, **renamed)) == 1
