import asyncio
import contextlib
import re
import signal

import pytest

from profiling_daemon import Runtime
from profiling_daemon.cli.top import Top
from profiling_daemon.client.connection import DaemonConnection
from protocol.extension import RuntimeInfo
from tests.processes import ROOT, cli
from tests.reports import layer_counts, report_of
from tests.timelines import LAYERS, Player
from tests.waiting import eventually

FLOOD = f"""
import sys; sys.path.append({str(ROOT)!r})
from tests.peers import FakeRuntime
from tests.timelines import Player
player = Player(FakeRuntime("runtimes", process="flood"))
while True:
    player.infer(500)
"""


class Screen:
    def __init__(self, pilot):
        self.press = pilot.press
        self._app = pilot.app

    def __str__(self):
        return "\n".join(strip.text for strip in self._app.screen._compositor.render_strips())

    async def shows(self, pattern, present=True):
        try:
            await eventually(lambda: bool(re.search(pattern, str(self), re.DOTALL)) == present)
        except TimeoutError:
            pytest.fail(f"waited for {pattern!r} on\n{self}")


@contextlib.asynccontextmanager
async def top():
    async with DaemonConnection(None) as link, Top(link, None, 0.1).run_test(size=(80, 24)) as pilot:
        yield Screen(pilot)


async def test_the_empty_state_tells_how_to_connect_and_shows_the_machine(daemon):
    async with top() as screen:
        await screen.shows("No program is connected.*m_EnableProfiling.*Runtime")
        await screen.shows("CPU busy .*[▁-█]{3}.*Memory used .*Quit.*Timeline")


async def test_a_real_runtime_from_its_arrival_through_its_timeline_to_its_departure(armnn, classifier, home):
    async with top() as screen:
        program = await asyncio.to_thread(classifier, size=32)
        program.begin(10**6)
        await screen.shows(rf"classifier_{program.pid} +[1-9][\d.]* +\d+% +[\d.]+ MiB +off")
        await screen.press("t")
        await screen.shows(r"can crash Arm NN[^\n]*y/n")
        await screen.press("n", "y")
        assert armnn.runtimes(1)[0]["timeline"] is None

        await screen.press("t", "y")
        await screen.shows(r"classifier_\d+ +[\d.]+ +[\d.]+ ms +[\d.]+ ms .* on .*Share[^\n]*\n conv1 +CpuRef")
        await screen.press("w")
        await screen.shows("saved top-")
        [saved] = home.glob("top-*.capture")
        assert layer_counts(report_of(saved)).keys() >= set(LAYERS)

        await screen.press("t")
        await screen.shows("Press t to turn")
        program.process.kill()
        await screen.shows("No program is connected")


async def test_a_python_program_has_rates_and_notes_and_needs_no_warning(daemon):
    async def serve(runtime):
        counter = runtime.counter("network_inferences", "Net")
        conv = runtime.layer("conv", backend="CUDA launch")
        while True:
            counter.add(2)
            with runtime.span("Net"), conv.span():
                pass
            with runtime.span("Net"):
                await asyncio.sleep(0.02)

    with Runtime(name="app") as runtime:
        runtime.note("gpu", "[b]Only launches\x1b are timed.")
        serving = asyncio.create_task(serve(runtime))
        async with top() as screen:
            await screen.shows(r"app_\d+ +[1-9][^\n]* off.*Net: [1-9][\d.]* inferences a second")
            await screen.shows(re.escape(r"[b]Only launches\x1b are timed."))
            await screen.press("t")
            await screen.shows(r"layers cover \d+ of \d+ inferences.*conv +CUDA launch")
            assert "Arm NN" not in str(screen)
        serving.cancel()


async def test_it_turns_on_no_timeline_that_another_owner_of_the_pid_would_get_too(daemon):
    async with DaemonConnection(None) as link, (app := Top(link, None, 0.1)).run_test(size=(100, 24)) as pilot:
        for key in (1, 2):
            app._recent.feed(RuntimeInfo(key, 1, f"contained{key}", "contained", process_key=key), 0)
        screen = Screen(pilot)
        await screen.shows("contained1.*contained2")
        await screen.press("t")
        await screen.shows("Another program has the same pid")


async def test_keys_filter_sort_pause_and_change_the_period(daemon, fake):
    fake(process="[b]alpha")
    player = Player(fake(process="zulu"))
    async with top() as screen:
        await screen.shows("alpha.*zulu.*───")
        player.infer(50)
        await screen.press("s")
        await screen.shows("by rate.*zulu[^\n]*\n[^\n]*alpha")

        await screen.press("slash", *"zu", "enter")
        await screen.shows("alpha", present=False)
        await screen.press("escape", "p")
        await screen.shows("PAUSED")
        fake(process="mike")
        await screen.shows("3 runtimes")
        assert "mike" not in str(screen)
        await screen.press("p", "plus")
        await screen.shows("every 250 ms.*mike")
        await eventually(lambda: 250_000 in [client["period_us"] for client in daemon.status()["clients"]])


async def test_it_shows_a_lost_daemon_and_recovers(daemon, fake):
    fake(process="camera")
    async with top() as screen:
        await screen.shows(r"camera_\d+ .*MiB")
        daemon.stop(signal.SIGKILL)
        await screen.shows(r"DAEMON LOST.*camera_\d+ +\?")
        daemon.start()
        await screen.shows("DAEMON LOST", present=False)
        await screen.shows(r"camera_\d+ [^\n]*MiB.*1 gap so far")


async def test_keys_still_work_under_a_flood(daemon, processes):
    async with top() as screen:
        processes.python(FLOOD)
        await screen.shows(r"flood_\d+ +[\d,]{5,}.*conv1")
        await screen.press("p")
        await screen.shows("PAUSED")


def test_it_needs_a_terminal():
    assert "use `watch`" in cli("top", status=1).stderr
