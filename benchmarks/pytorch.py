"""What PyTorch's adapter costs: for one module call, and for a real model."""

import contextlib
import functools
import time

from benchmarks.harness import Row, medians, slowdown
from profiling_daemon import Runtime
from profiling_daemon.adapters.pytorch import PyTorchAdapter
from tests.processes import Daemon
from tests.waiting import wait_until

BLOCKS = 40
MODULES = 1 + BLOCKS * 7
INFERENCES = 100  # fewer spans than the buffer holds, so that none is dropped instead of encoded
PAIRS = 800


@contextlib.contextmanager
def adapted(processes, timeline):
    """Leaving it waits until everything is encoded and sent."""
    import torch

    with Runtime(f"unix:{processes.home}/runtimes", timeline=timeline) as runtime:
        wait_until(lambda: runtime.connected)
        adapter = PyTorchAdapter(runtime)
        adapter.start(torch)
        yield
        assert adapter.on
        assert runtime.recording == timeline
        adapter.stop()


def wait_until_idle():
    """Returns once the process's other threads have all but stopped working."""

    def idle():
        before = time.process_time()
        time.sleep(0.1)
        return time.process_time() - before < 0.002

    wait_until(idle)


def module_call(bench):
    """On tiny modules, so that their own time hides nothing. `torch.profiler` pays for each of their operators."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    kinds = [lambda: nn.Linear(4, 4), lambda: nn.LayerNorm(4), nn.ReLU] * 2
    model = nn.Sequential(*(nn.Sequential(*(kind() for kind in kinds)) for _ in range(BLOCKS)))
    batch = torch.ones(1, 4)

    def cost(profiler):
        with profiler, torch.inference_mode():
            model(batch)
            wait_until_idle()  # layers are found and declared once, at the first call
            start = time.process_time_ns()
            for _ in range(INFERENCES):
                model(batch)
        return [(time.process_time_ns() - start) / (INFERENCES * MODULES)]

    with bench.scene() as (processes, _):
        Daemon(processes).start()
        [plain], [ours], [theirs] = medians(
            lambda: cost(contextlib.nullcontext()),
            lambda: cost(adapted(processes, timeline=True)),
            lambda: cost(torch.profiler.profile()),
            runs=11,
        )
    ratio = (ours - plain) / (theirs - plain)
    yield Row(
        "Added to a PyTorch module call, encoded and sent",
        f"{ours - plain:,.0f} ns",
        f"`torch.profiler` with its stop, {theirs - plain:,.0f} ns",
        ratio,
        "≤ 0.5×",
        ratio <= 0.5,
    )


def distilgpt2(bench, pairs=PAIRS):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = torch.arange(16).unsqueeze(0)
    with torch.inference_mode(), bench.scene() as (processes, _):
        Daemon(processes).start()
        cache = model(prompt).past_key_values

        def one_token(call):
            torch.nn.Module.__call__ = call
            start = time.thread_time_ns()
            model(prompt[:, :1], past_key_values=cache)
            spent = time.thread_time_ns() - start
            cache.crop(-1)
            return spent

        for timeline, most in ((True, 0.02), (False, 0.005)):
            plain_call = torch.nn.Module.__call__
            with adapted(processes, timeline):
                our_call = torch.nn.Module.__call__
                plain, ours = (functools.partial(one_token, call) for call in (plain_call, our_call))
                token, share, margin = slowdown(plain, ours, pairs)
                torch.nn.Module.__call__ = our_call
            yield Row(
                f"A token of distilgpt2, timeline {'on' if timeline else 'off'}",
                f"{share:+.2%} ± {margin:.2%}",
                f"no adapter, {token / 1e6:.1f} ms",
                target=f"≤ {most:.1%}",
                met=share <= most,
            )
