"""`python -m benchmarks.pictures [FOLDER]` makes the manual's pictures again, from real models.

It needs what the benchmarks need, and Chromium. The pictures show real times, so use a quiet machine.
"""

import asyncio
import dataclasses
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import Bench
from profiling_daemon.address import Address
from profiling_daemon.analysis.report import summarize
from profiling_daemon.cli.top.app import Top
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.exports.page import render
from tests.adapters.onnx_models import minilm
from tests.processes import CLI, ROOT, Classifier, Daemon, cli
from tests.viewers import chromium, perfetto_ui, tab

# The programs pause between inferences, so that together they fit on two cores.
CAMERA = """
import time, torch, transformers
model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
with torch.inference_mode():
    while True:
        model(torch.rand(1, 3, 224, 224))
        print(flush=True)
        time.sleep(0.1)
"""
SEARCH = """
import sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
tokens = numpy.ones((1, 32), numpy.int64)
while True:
    session.run(None, {each.name: tokens for each in session.get_inputs()})
    print(flush=True)
    time.sleep(0.04)
"""
# Unfolds every program's tracks, and zooms to the middle inference of ResNet-50.
ARRANGE_PERFETTO = """
async () => {
  const { commands, trace } = window.app;
  await commands.runCommand("dev.perfetto.ToggleLeftSidebar");
  await commands.runCommand("dev.perfetto.ExpandAllGroups");
  const found = await trace.engine.query(`
    with inference as (select ts, dur from slice where depth = 0 and name like 'ResNet%')
    select * from inference order by ts limit 1 offset (select count(*) / 2 from inference)`);
  const { ts, dur } = found.firstRow({ ts: 0n, dur: 0n });
  trace.scrollTo({ time: { start: ts, end: ts + dur, viewPercentage: 0.9 } });
  await waitForPerfettoIdle(1000);
}
"""
TOP_SIZE = (100, 30)
TOP_PERIOD = 0.25
TOP_SECONDS = 18  # fills its plots


def main(folder):
    # The programs run in a namespace with no network, so their models are fetched first.
    snapshot_download("microsoft/resnet-50", allow_patterns=["config.json", "model.safetensors"])
    search_model = minilm()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # PyTorch leaves a core to the rest
    with Bench() as bench:
        resnet = Path(bench.name, "resnet.capture")
        device = Path(bench.name, "device.capture")
        record_resnet(bench, resnet)
        screen = watch_device(bench, search_model, device)
        with chromium() as browser:
            draw_top(browser, screen, folder / "top.png")
            draw_page(browser, resnet, folder / "page.png")
            draw_perfetto(browser, device, folder / "perfetto.png")


def record_resnet(bench, capture):
    """The page shows the command, so that has no absolute path."""
    with bench.scene() as (_, namespace):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = namespace.command(*CLI, "run", "-o", capture, "--", "python", "examples/resnet.py")
        subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": path}, check=True)


def watch_device(bench, search_model, capture):
    """Runs PyTorch, ONNX Runtime and Arm NN at once. Records them, and returns `top`'s screen as SVG."""
    with bench.scene() as (processes, namespace):
        Daemon(processes, namespace=namespace).start()
        start_service(processes, namespace, "camera", CAMERA)
        start_service(processes, namespace, "search", SEARCH, search_model)
        Classifier(processes, namespace.command(bench.classifier), size=32, pause_us=30_000, timeline=1).begin(10**6)
        screen = asyncio.run(top_screen())
        cli("record", "-o", capture, "--duration", "10s", "--counter", "CPU time")
    return screen


def start_service(processes, namespace, name, source, *arguments):
    """Starts a Python program under its own name, and waits for its first inference."""
    script = Path(name).absolute()
    script.write_text(f"#!{sys.executable}{source}")
    script.chmod(0o755)
    program = processes.start(namespace.command(*CLI, "exec", "--timeline", "--", script, *arguments))
    while not program.out():
        assert program.poll() is None, program.err()
        time.sleep(0.1)


async def top_screen():
    address = Address("unix", "clients")  # `top` shows it, so it is relative
    async with DaemonConnection(address) as connection:
        top = Top(connection, None, TOP_PERIOD)
        async with top.run_test(size=TOP_SIZE):
            await asyncio.sleep(TOP_SECONDS)
            return top.export_screenshot(title="profiling-daemon top")


def draw_top(browser, screen, picture):
    with browser.new_context(viewport={"width": 1000, "height": 900}, offline=True) as context:
        page = context.new_page()
        page.set_content(screen)
        check_anonymous(page.locator("svg").text_content())
        page.locator("svg").screenshot(path=picture, omit_background=True)


def draw_page(browser, capture, picture):
    summary = summarize(capture)
    summary.origin = dataclasses.replace(summary.origin, host=None, kernel=None)
    html = capture.with_suffix(".html")
    html.write_text(render(summary, capture.name))
    with tab(browser, html) as page:
        page.locator(".icicle .boxes > *").first.wait_for()
        check_anonymous(page.inner_text("body"))
        page.screenshot(path=picture)


def draw_perfetto(browser, capture, picture):
    trace = capture.with_suffix(".pftrace")
    cli("export", capture, "-o", trace)
    with perfetto_ui(browser, trace) as page:
        page.evaluate(ARRANGE_PERFETTO)
        check_anonymous(page.inner_text("body"))
        last = page.locator(".pf-track").last.bounding_box()
        size = {"width": page.viewport_size["width"], "height": last["y"] + last["height"]}
        page.screenshot(path=picture, clip={"x": 0, "y": 0, **size})


def check_anonymous(text):
    for private in (os.uname().nodename, str(ROOT), str(Path.home()), tempfile.gettempdir()):
        assert not re.search(rf"(?<!\w){re.escape(private)}\b", text), f"a picture would show {private}"


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute() if sys.argv[1:] else ROOT / "docs/images")
