"""The timelines that the user turns on.

Each gets a connection of its own. The daemon keeps a timeline on for as long as the client that
asked for it stays, so closing that connection turns it off, even when `top` is killed.
"""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from textual.worker import Worker

from profiling_daemon.address import Address
from profiling_daemon.analysis.model import process_of
from profiling_daemon.analysis.recent import RecentRuntime
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.errors import ProfilingError
from protocol.extension import RuntimeInfo, Scope
from protocol.packets import ActivateTimeline
from protocol.producer import Producer

_WARNING = "A timeline can crash Arm NN or fail inferences under 1 ms. Turn it on? y/n"
_SHARED_PID = (
    "Another program has the same pid, and would get a timeline too, so top leaves this one off."
)
_NOT_OURS = "The program or another client turned its timeline on, so top leaves it alone."

_Process = tuple[int, int]  # as `process_of` gives it


class Timelines:
    """`start` runs a task in the background, and `tell` shows the user a message in a style."""

    def __init__(
        self,
        address: Address,
        tls: Path | None,
        runtimes: Mapping[int, RecentRuntime],
        start: Callable[[Awaitable[None]], Worker[None]],
        tell: Callable[[str, str], None],
    ) -> None:
        self._address = address
        self._tls = tls
        self._runtimes = runtimes
        self._start = start
        self._tell = tell
        self._asked_about: _Process | None = None  # whose timeline awaits the user's y or n
        self._activations: dict[_Process, Worker[None]] = {}

    def toggle(self, runtime: RuntimeInfo) -> None:
        process = process_of(runtime)
        if process in self._activations:
            self._activations.pop(process).cancel()
            self._tell("Its timeline goes off, unless something else wants it.", "")
        elif runtime.timeline:
            self._tell(_NOT_OURS, "")
        elif not self._owns_pid(process):
            self._tell(_SHARED_PID, "")
        elif self._runs_armnn(process):
            self._asked_about = process
            self._tell(_WARNING, "bold yellow")
        else:
            self._turn_on(process)

    def confirm(self) -> None:
        if self._asked_about:
            self._turn_on(self._asked_about)

    def withdraw_question(self) -> None:
        self._asked_about = None
        self._tell("", "")

    def end_strays(self) -> None:
        """Withdraws the requests that would now give another owner of a pid a timeline."""
        if self._asked_about and not self._owns_pid(self._asked_about):
            self.withdraw_question()
        for process in [process for process in self._activations if not self._owns_pid(process)]:
            self._activations.pop(process).cancel()
            self._tell("", "")

    def _turn_on(self, process: _Process) -> None:
        self._asked_about = None
        self._activations[process] = self._start(self._activate(process))
        self._tell("It stays on until you press t again, or quit.", "")

    def _runs_armnn(self, process: _Process) -> bool:
        """Whether any runtime of a process is Arm NN. Their timelines are turned on together."""
        runtimes = [runtime.info for runtime in self._runtimes.values()]
        return any(
            Producer.from_info(info).is_armnn for info in runtimes if process_of(info) == process
        )

    def _owns_pid(self, process: _Process) -> bool:
        """Whether a process is connected and alone has its pid, by which a timeline is asked."""
        pid, _ = process
        runtimes = [runtime.info for runtime in self._runtimes.values()]
        return {process_of(info) for info in runtimes if info.pid == pid} == {process}

    async def _activate(self, process: _Process) -> None:
        """Keeps a process's timeline on, until this task is cancelled."""
        pid, _ = process
        try:
            async with DaemonConnection(self._address, self._tls, Scope(pid)) as connection:
                connection.subscribe(ActivateTimeline())
                async for _ in connection:
                    pass
        except ProfilingError as error:
            del self._activations[process]
            self._tell(str(error), "bold red")
