"""An exception at any instruction of a span costs that span alone."""

import contextlib
import gc
import itertools
import sys

import pytest

from profiling_daemon import CpuTimer, WallClockTimer
from tests.reports import networks
from tests.waiting import TIMEOUT


def plain(runtime):
    with runtime.span("hit"):
        pass


def measured(runtime):
    with runtime.span("hit", [CpuTimer(), WallClockTimer()]):
        pass


def decorated(runtime):
    runtime.span("hit", id="a41")(int)()


def interrupt(program, runtime, step):
    """Raises at that step, if there is one. The start of a function is a step, as it is for a signal's handler."""
    steps = itertools.count()

    def trace(frame, event, _):
        if frame.f_code is program.__code__:
            return None
        frame.f_trace_opcodes = True
        if event in ("call", "opcode") and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 traces no opcodes unless this comes first
    gc.disable()  # a collection would run others' callbacks and finalizers, which swallow the exception
    sys.settrace(trace)
    try:
        program(runtime)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(before)
        gc.enable()
    return None


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("program", [plain, measured, decorated])
def test_an_exception_at_any_instruction_leaves_later_spans_in_their_place(recorded, program, inside):
    errors = []

    def hit_everywhere(runtime):
        for step in itertools.count():
            with runtime.span("around") if inside else contextlib.nullcontext() as around:
                errors.append(interrupt(program, runtime, step))
                with runtime.span("afterwards") as afterwards:
                    assert afterwards._parent is around, step
            if errors[-1] is None:
                return

    report = recorded(hit_everywhere)
    found = {network["name"]: network for network in networks(report)}
    assert len(errors) > 100
    assert report["complete"]
    if inside:
        assert set(found) == {"around"}
        assert {layer["name"]: layer["count"] for layer in found["around"]["layers"]}["afterwards"] == len(errors)
    else:
        assert found["afterwards"]["inferences"]["count"] == len(errors)


def test_real_signals_cost_no_later_span(processes):
    source = """
import signal, profiling_daemon
runtime = profiling_daemon.Runtime(timeline=True, buffer=10**6)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for number in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, (20 + number % 50) / 1e6)
        while True:
            with runtime.span("infer"), runtime.span("layer"):
                pass
    except KeyboardInterrupt:
        with runtime.span("afterwards") as span:
            assert span._parent is None
"""
    program = processes.python(source)
    assert (program.wait(TIMEOUT), program.err()) == (0, "")


def test_a_span_that_cannot_be_encoded_is_counted_as_dropped(recorded):
    class Unhashable(str):
        __hash__ = None

    def program(runtime):
        with runtime.span("first"), runtime.span(Unhashable("impossible")):
            pass
        with runtime.span("second"):
            pass

    report = recorded(program)
    assert {"first", "second"} <= {network["name"] for network in networks(report)}
    assert [counter["total"] for counter in report["counters"] if counter["name"] == "Dropped spans"] == [1]
