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


def model_cost(runtime):
    """The whole process's nanoseconds of CPU for one layer, as an adapter would time a model of 280."""
    network = runtime.network("model")
    blocks = [
        (
            runtime.layer(f"block{block}", type="Bottleneck"),
            [runtime.layer(f"block{block}.conv{conv}", type="Conv2d") for conv in range(6)],
        )
        for block in range(40)
    ]
    inferences = 200
    process = time.process_time_ns()
    for number in range(inferences):
        with network.span() as span:
            span.set(id=f"request {number}", size=number)
            for block, convs in blocks:
                with block.span():
                    for conv in convs:
                        with conv.span():
                            pass
    runtime.close()
    return [(time.process_time_ns() - process) / (inferences * 280)]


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

        def ours(timeline, measure=lambda runtime: cost(runtime.span, runtime.close)):
            with Runtime(f"unix:{processes.home}/runtimes", timeline=timeline) as runtime:
                wait_until(lambda: runtime.connected)
                return measure(runtime)

        sides = lambda: ours(True), viztracer, opentelemetry, lambda: ours(False), lambda: cost(Empty)
        heard, viz, otel, unheard, empty = medians(*sides, runs=41)  # each is short, and so is noisy
        [[layer]] = medians(lambda: ours(True, model_cost), runs=11)
    for work, own, name, other, most in (
        ("cost to the caller", heard[0], "VizTracer's `log_event`", viz[0], 0.5),
        ("with its encoding and sending", heard[1], "OpenTelemetry SDK", otel[1], 0.11),
        ("as a nested layer of 280, encoded and sent", layer, "OpenTelemetry SDK", otel[1], 0.17),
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
    """The sending thread needs the interpreter's lock, and this program gives it up only when made to.

    The program is measured in CPU time, its sending thread's included. On an idle machine that is
    the elapsed time, and on a busy one it leaves out the time that other work had the core.
    """

    def side(seconds=3):
        with bench.scene() as (processes, _):
            Daemon(processes).start()
            recorder = record(processes)
            with Runtime(f"unix:{processes.home}/runtimes", timeline=True, buffer=1000) as runtime:
                wait_until(lambda: runtime.connected)
                start = time.process_time()
                while time.process_time() < start + seconds:
                    for _ in range(1000):  # reading this clock is a system call
                        with runtime.span("detect"):
                            pass
            spent = time.process_time() - start
            return (inference_count(stop(recorder)) / spent,)

    [[rate]] = medians(side)
    yield Row(
        "Spans delivered from a program that never waits", f"{rate:,.0f}/s", target="≥ 100,000/s", met=rate >= 100_000
    )
