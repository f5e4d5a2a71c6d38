"""`demo`: a real daemon, a real program and a real client, on sockets of their own."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from profiling_daemon.address import Address
from profiling_daemon.analysis.report import Document, document
from profiling_daemon.cli import export, loop, report, report_view
from profiling_daemon.cli.launch import open_or_start
from profiling_daemon.cli.watch import Board, line_printer
from profiling_daemon.client.capture import check_free
from profiling_daemon.client.recorder import Recorder
from profiling_daemon.errors import ProfilingError
from profiling_daemon.exports import cause_text
from protocol.extension import Scope

_PIPELINE = "profiling_daemon.cli.pipeline"
_COUNTERS = ("Frames", "Brightness", "CPU *", "Resident memory", "Memory used")
_PLANTED_FRAME = 20


def demo(duration: float, output: Path | None, force: bool) -> None:
    """Shows a small program's counters live, then its report, its planted spike and its trace."""
    directory = output or Path(tempfile.mkdtemp(prefix="profiling-daemon-demo-"))
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ProfilingError(f"cannot make {directory}: {error.strerror}") from None
    capture = directory / "demo.capture"
    trace = directory / "demo.pftrace"
    for path in (capture, trace):
        check_free(path, force)
    print(
        "A Python camera pipeline is running. "
        "These are its counters and the machine's, live from the daemon:\n"
    )
    with tempfile.TemporaryDirectory(prefix="profiling-daemon-") as sockets:
        clients = Address("unix", f"{sockets}/clients")
        runtimes = Address("unix", f"{sockets}/runtimes")
        recorder = Recorder(capture, force=True, address=clients, tls=None, scope=Scope())
        loop.run(_record(recorder, clients, runtimes, duration))
    print("\nWhere its time went:\n")
    result = document(report.read(capture))
    report_view.show(result, counters=False)
    print(f"We planted a spike: in frame {_PLANTED_FRAME}, another thread collected garbage.")
    print(_found_in_planted_frame(result), end="\n\n")
    sys.stdout.flush()
    export.export(capture, trace, "perfetto", force=True)
    print("For your own program: profiling-daemon run -- python app.py")


def _found_in_planted_frame(result: Document) -> str:
    networks = [network for runtime in result["runtimes"] for network in runtime["networks"]]
    for network in networks:
        for item in network["slowest"]:
            if item["attributes"].get("frame") == _PLANTED_FRAME:
                return f"The report found that it {cause_text.headline(item)}."
    return "On this machine it did not stand out from the other frames."


async def _record(recorder: Recorder, clients: Address, runtimes: Address, duration: float) -> None:
    daemon = await open_or_start(recorder.connection, clients, runtimes)
    try:
        async with recorder:
            await _watch_pipeline(recorder, runtimes, duration)
    finally:
        if daemon:  # it leaves with its last client, and so does its keeper
            await asyncio.to_thread(daemon.wait)


async def _watch_pipeline(recorder: Recorder, runtimes: Address, duration: float) -> None:
    board = Board(recorder.connection) if sys.stdout.isatty() else None
    show = board.show if board else line_printer(recorder.connection, as_json=False)
    period = 0.25 if board else 1
    await recorder.begin(_COUNTERS, period, activate=False)
    arguments = [str(runtimes), str(duration), str(_PLANTED_FRAME)]
    command = [sys.executable, "-P", "-m", _PIPELINE, *arguments]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # its idle threads would spin
    program = await asyncio.create_subprocess_exec(
        *command, env=environment, start_new_session=True
    )
    ended = asyncio.Event()
    waiting = asyncio.create_task(program.wait())
    waiting.add_done_callback(lambda _: ended.set())
    drawing = [board.draw] if board else []
    try:
        await loop.until(asyncio.Event(), lambda: recorder.follow(ended, show), *drawing)
    finally:
        if program.returncode is None:
            program.kill()
    status = await waiting
    if status != 0:
        raise ProfilingError(f"the pipeline failed with status {status}")
