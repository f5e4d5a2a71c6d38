"""What every adapter gets from the base: faults, networks, counts and attributes."""

import sys

import pytest

from profiling_daemon.adapters.networks import MAX_NAMESAKES, MAX_NETWORKS, input_attributes
from profiling_daemon.analysis.report import ONLY_COUNTED
from tests.adapters.helpers import counted, networks_by_name, runtime_notes
from tests.adapters.tiny import with_tiny
from tests.docs import example
from tests.processes import cli
from tests.reports import networks, report_of


@pytest.fixture
def run(profiled, home):
    return lambda source, **options: profiled(with_tiny(home, source), **options)


def test_a_fault_turns_the_adapter_off_and_the_call_runs_once(run):
    report = run("""
        import tiny

        def begin(self, model, batch):
            raise KeyError("lost")

        wrapped = tiny.Model.predict
        tiny.Model().predict(tiny.Batch(1))
        TinyAdapter.network = begin
        assert tiny.Model().predict(tiny.Batch(2)) == (2,)
        assert tiny.Model.predict is wrapped.__wrapped__
        assert wrapped(tiny.Model(), tiny.Batch(3)) == (3,)
        assert len(tiny.calls) == 3
    """)
    assert runtime_notes(report) == ["Tiny is not being profiled: its adapter failed with KeyError: 'lost'"]
    assert counted(report) == {"Model": 1}
    assert report["err"] == ""


def test_the_programs_mistakes_are_its_own(run):
    report = run("""
        import tiny

        def mistakes(predict):
            for arguments in [(), (None,), (1, 2)]:
                try:
                    predict(tiny.Model(), *arguments)
                except Exception as error:
                    yield repr(error), error.__context__

        assert list(mistakes(tiny.Model.predict)) == list(mistakes(tiny.Model.predict.__wrapped__))
        assert len(tiny.calls) == 2
        type("Later", (tiny.Model,), {})().predict(tiny.Batch(1))
    """)
    assert runtime_notes(report) == []
    assert counted(report)["Later"] == 1


def test_an_unknown_version_is_left_alone(profiled, home):
    source = with_tiny(home, "import tiny; assert not hasattr(tiny.Model.predict, '__wrapped__')")
    (home / "tiny.py").write_text((home / "tiny.py").read_text().replace("1.4.0", "2.0.0rc1"))
    assert runtime_notes(profiled(source)) == [
        "Tiny is not being profiled: its version is 2.0.0rc1+cpu, and the adapter knows those from 1.2 and before 2"
    ]


def test_another_tools_wrapper_is_kept(run):
    source = """
        import tiny
        with Runtime(adapters=True):
            ours = tiny.Model.predict
            theirs = tiny.Model.predict = lambda *arguments: ours(*arguments)
        assert tiny.Model.predict is theirs
        assert tiny.Model().predict(tiny.Batch(4)) == (4,)
    """
    assert counted(run(source, start=False)) == {}


def test_a_model_for_every_request_is_counted_and_bounded_with_the_timeline_off(run):
    source = """
        import gc, tiny, weakref
        gc.disable()
        for number in range(1200):
            for kind in (tiny.Model, type(f"Kind{number}", (tiny.Model,), {})):
                model = kind()
                model.predict(tiny.Batch(1))
                alive = weakref.ref(model)
                del model
                assert alive() is None
    """
    report = run(source, timeline=False)
    counts = counted(report)
    assert networks(report) == []
    assert (len(counts), sum(counts.values())) == (MAX_NETWORKS + 2, 2400)
    assert (counts["Model"], counts["Model #32"], counts["Model #33+"]) == (1, 1, 1200 - MAX_NAMESAKES)
    assert len(runtime_notes(report)) == 2
    assert ONLY_COUNTED in report["notes"]


def test_threads_that_meet_a_model_together_share_its_network(run):
    report = run("""
        import threading, tiny
        sys.setswitchinterval(1e-6)
        models = [tiny.Model() for _ in range(20)]
        together = threading.Barrier(4)

        def work():
            for model in models:
                together.wait()
                model.predict(tiny.Batch(1))

        for _ in range(4):
            threading.Thread(target=work).start()
    """)
    assert list(counted(report).values()) == [4] * 20


def test_a_framework_that_imports_another_is_adapted_once_it_is_whole(profiled, home):
    source = with_tiny(home, "import tiny; tiny.Model().predict(tiny.Batch(1))")
    importing_another = "import profiling_daemon.adapters; profiling_daemon.adapters.start()\n"
    (home / "tiny.py").write_text(importing_another + (home / "tiny.py").read_text())
    assert counted(profiled(source)) == {"Model": 1}


@pytest.mark.parametrize(
    ("shapes", "attributes"),
    [
        ([(1, 3, 8, 8), [1, 4]], {"input_shapes": "1x3x8x8, 1x4", "input_size": 196}),
        ([(), (0, 5)], {"input_shapes": "scalar, 0x5", "input_size": 1}),
        ([], {}),
    ],
)
def test_inputs_are_described(shapes, attributes):
    assert input_attributes(shapes) == attributes


def test_a_postponed_execution_keeps_its_place_and_is_hurried_at_the_close(profiled):
    source = """
        import time
        from profiling_daemon import Execution, Runtime
        with Runtime() as runtime, runtime.span("request"):
            start = time.monotonic_ns()
            place = runtime.postpone(lambda: place.settle(Execution("npu", start, start + 1)))
    """
    [layer] = networks_by_name(profiled(source, start=False))["request"]["layers"]
    assert (layer["name"], layer["count"]) == ("npu", 1)


def test_the_manuals_adapter(processes, home):
    cli("run", "-o", "noise", sys.executable, "-c", example("docs/frameworks.md", "python", "class NormalAdapter"))
    report = report_of(home / "noise")
    assert set(networks_by_name(report)) == {"Noise", "Noise #2"}
    assert counted(report) == {"Noise": 1, "Noise #2": 1}
