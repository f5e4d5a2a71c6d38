import asyncio
import contextlib
import re
import signal
import time

import pytest

from profiling_daemon import Runtime
from profiling_daemon.analysis.recent import Peak
from profiling_daemon.cli.top.app import Top
from profiling_daemon.cli.top.layout import Part, divide
from profiling_daemon.cli.top.trends import latency_lines
from profiling_daemon.client.connection import DaemonConnection
from protocol.extension import Gap, RuntimeInfo
from tests.processes import ROOT, cli
from tests.reports import layer_counts, report_of
from tests.spikes import spiky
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
        conv = runtime.layer("a.long.path." * 6 + "conv", backend="CUDA launch")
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
            await screen.shows(r"layers cover \d+ of \d+ inferences.*…\S*conv +CUDA launch")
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


async def keep_inferring(player):
    while True:
        player.infer(5)
        await asyncio.sleep(0.5)


async def test_keys_filter_sort_pause_and_change_the_period(daemon, fake):
    fake(process="[b]alpha")
    player = Player(fake(process="zulu"))
    async with top() as screen:
        await screen.shows("alpha.*zulu.*───")
        await screen.press("s")
        playing = asyncio.create_task(keep_inferring(player))  # one burst could leave the window unseen
        await screen.shows("by rate.*zulu[^\n]*\n[^\n]*alpha")
        playing.cancel()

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


async def test_notices_push_nothing_off_the_screen(daemon, fake):
    for number in range(6):
        fake(process=f"other{number}")
    with Runtime(name="app") as runtime:
        for number in range(5):
            runtime.note(f"topic {number}", "A long note. " * 20)
        async with top() as screen:
            await screen.shows("7 runtimes.*A long note.*CPU busy")
            screen._app._recent.feed(Gap(runtime=0, cause="a long cause " * 30, bytes=0, packets=0), 0)
            screen._app._tell("A long message. " * 30)
            await screen.press("slash")
            await screen.shows(
                r"^ 7 runtimes.*Infer/s.*app_\d.*other0.*Press t.*A long note.*…"
                r".*CPU busy.*1 gap so far.*A long message.*….*Part of a runtime's.*Filter"
            )


@pytest.mark.parametrize("is_slow_open", [False, True])
def test_the_parts_fill_any_screen_exactly_and_runtimes_and_losses_come_first(is_slow_open):
    for rows in range(3, 80):
        for want in (1, 3, 100):
            granted = divide(rows, dict.fromkeys(set(Part) - {Part.DETAIL}, want), is_slow_open)
            assert sum(granted.values()) == rows
            assert granted[Part.RUNTIMES] >= min(want, 2)
            assert granted[Part.LOSSES] >= 1
            assert rows < 21 or all(granted.values())


async def test_slow_inferences_are_listed_and_explained_after_their_program_has_left(daemon, fake):
    runtime = fake()
    async with top() as screen:
        await screen.shows("fake_.*Quit.*Explain")
        await screen.press("e")
        await screen.shows("No inference has stood out yet")
        await screen.press("e")
        runtime.send(spiky(time.monotonic_ns() - 60 * 10**9, network="[b]net\x1b").timeline())
        await screen.shows(r"Max latency +35 ms")
        runtime.sock.close()
        await screen.shows(
            r"Slow inferences: 2, the slowest 35 ms \(\d\d:\d\d:\d\d\)"
            r".* 25 ms +\[b\]net\\x1b +garbage collection 20 ms.* 35 ms .*No program is connected"
        )
        await screen.press("e")
        await screen.shows(r"It took 25 ms, 20 ms more than usual.*\+20 ms in head; id=r30.*gc\.freeze")
        await screen.press("down")
        await screen.shows(r"It took 35 ms.*\+30 ms in conv; id=r20")
        await screen.press("s")
        await screen.shows(r"by latency.*\n[\d: ]+ 35 ms [^\n]*\n[\d: ]+ 25 ms ")
        await screen.press("slash", *"hea", "enter")
        await screen.shows("It took 25 ms")
        await screen.press("escape", "escape")
        await screen.shows("by name.*No program is connected")


def test_the_latency_history_shows_small_spikes_beside_large_ones_and_marks_losses():
    usual = [Peak(2_000_000), Peak(2_200_000)]
    peaks = [*usual, Peak(723_000_000), *usual, Peak(20_000_000), Peak(), Peak(None, lost_data=True), *usual]
    [line] = latency_lines(peaks, 40)
    assert line.plain == "Max latency           723 ms  ▁▁█▁▁▄ ?▁▁"
    assert latency_lines(usual * 50, 40)[0].plain.endswith(" 2.2 ms  " + "▁" * 10)
    assert latency_lines([Peak()], 40) == []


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
