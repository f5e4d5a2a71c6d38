"""What one Python span costs, beside other tracers."""

import time

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from viztracer import VizTracer

from benchmarks.harness import Row, medians
from profiling_daemon import Runtime
from tests.processes import Daemon
from tests.reports import inference_count, record, stop
from tests.waiting import wait_until

INFERENCES, LAYERS = 2000, 9  # fewer spans than the buffer holds, so that none is dropped instead of encoded


class Empty:
    def __init__(self, name):
        pass

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        pass


class Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def cost(span, flush=lambda: None):
    """Nanoseconds of CPU for one span: the caller's, and the whole process's."""
    caller, process = time.thread_time_ns(), time.process_time_ns()
    for _ in range(INFERENCES):
        with span("detect"):
            for _ in range(LAYERS):
                with span("resize"):
                    pass
    caller = time.thread_time_ns() - caller
    flush()
    return [spent / (INFERENCES * (1 + LAYERS)) for spent in (caller, time.process_time_ns() - process)]


def viztracer():
    tracer = VizTracer(verbose=0)
    tracer.start()
    result = cost(tracer.log_event)
    tracer.stop()
    return result


def opentelemetry():
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Discard(), max_queue_size=65536))
    return cost(provider.get_tracer("bench").start_as_current_span, provider.shutdown)


def spans(bench):
    with bench.scene() as (processes, _):
        Daemon(processes).start()

        def ours(timeline):
            with Runtime(f"unix:{processes.home}/runtimes", timeline=timeline) as runtime:
                wait_until(lambda: runtime.connected)
                return cost(runtime.span, runtime.close)

        sides = lambda: ours(True), viztracer, opentelemetry, lambda: ours(False), lambda: cost(Empty)
        heard, viz, otel, unheard, empty = medians(*sides, runs=41)  # each is short, and so is noisy
    for work, own, name, other, most in (
        ("cost to the caller", heard[0], "VizTracer's `log_event`", viz[0], 0.5),
        ("with its encoding and sending", heard[1], "OpenTelemetry SDK", otel[1], 0.25),
        ("with nobody listening", unheard[0], "empty `with` block", empty[0], 3),
    ):
        yield Row(
            f"One span, {work}",
            f"{own:,.0f} ns",
            f"{name}, {other:,.0f} ns",
            own / other,
            f"≤ {most}×",
            own <= most * other,
        )


def busy(bench):
    """The sending thread needs the interpreter's lock, and this program gives it up only when made to."""

    def side(seconds=3):
        with bench.scene() as (processes, _):
            Daemon(processes).start()
            recorder = record(processes)
            with Runtime(f"unix:{processes.home}/runtimes", timeline=True, buffer=1000) as runtime:
                wait_until(lambda: runtime.connected)
                end = time.monotonic() + seconds
                while time.monotonic() < end:
                    with runtime.span("detect"):
                        pass
            return (inference_count(stop(recorder)) / seconds,)

    [[rate]] = medians(side)
    yield Row("Spans delivered from a program that never waits", f"{rate:,.0f}/s")
