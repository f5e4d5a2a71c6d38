"""One run of a shell command, which leaves no process behind to disturb the next run.

Unlike the program under `run`, it is not the user's to talk to. It has no input, its output is kept
in case it fails, and it has a session of its own, so that all its processes can be stopped at once.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
from typing import Self

import psutil

from profiling_daemon.cli.executable import NotStartedError
from profiling_daemon.cli.inheritance import Inheritance

_SHELL = "/bin/sh"
_KEPT_BYTES = 64 << 10  # of the output's end
_KEPT_LINES = 100
_PATIENCE_SECONDS = 2  # for processes to end by themselves, and again after SIGTERM
_POLL_SECONDS = 0.02


class ShellCommand:
    """`async with` starts it. Leaving the block stops whatever of it still runs."""

    def __init__(self, line: str, inheritance: Inheritance, variables: dict[str, str]) -> None:
        self.ended = asyncio.Event()
        self.left_processes = False  # some outlived the shell, and had to be stopped
        self._line = line
        self._inheritance = inheritance
        self._variables = variables
        self._output = bytearray()
        self._is_cut = False

    async def __aenter__(self) -> Self:
        try:
            self._process = subprocess.Popen(
                [_SHELL, "-c", self._line],
                env=self._inheritance.environment | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                close_fds=False,
                restore_signals=False,
                start_new_session=True,
                preexec_fn=self._inheritance.restore_signals,
            )
        except OSError as error:
            raise NotStartedError.from_error(_SHELL, error) from None
        assert self._process.stdout
        self._pipe = self._process.stdout.fileno()
        os.set_blocking(self._pipe, False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)
        self._waiting = asyncio.create_task(self._wait())
        self._waiting.add_done_callback(lambda _: self.ended.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._waiting.cancel()
        with self._process:
            try:
                await self._stop()
            finally:
                self._read()
                asyncio.get_running_loop().remove_reader(self._pipe)

    @property
    def returncode(self) -> int:
        """The shell's exit status, or minus the signal that ended it, once it has ended."""
        return self._process.returncode

    def last_lines(self) -> list[str]:
        """The end of what it wrote to stdout and stderr."""
        lines = self._output.decode(errors="backslashreplace").expandtabs().splitlines()
        if self._is_cut or len(lines) > _KEPT_LINES:
            return ["…", *lines[-_KEPT_LINES:]]
        return lines

    def _read(self) -> None:
        try:
            data = os.read(self._pipe, _KEPT_BYTES)
        except BlockingIOError:
            return
        if not data:
            asyncio.get_running_loop().remove_reader(self._pipe)
        self._output += data
        self._is_cut |= len(self._output) > _KEPT_BYTES
        del self._output[:-_KEPT_BYTES]

    async def _wait(self) -> None:
        await asyncio.to_thread(self._process.wait)
        await self._wait_for_group()
        self.left_processes = self._is_group_alive()

    async def _stop(self) -> None:
        """Asks first. If this is cancelled, as by a second Ctrl-C, it kills at once."""
        if not self._is_group_alive():
            return
        try:
            self._signal_group(signal.SIGTERM)
            await self._wait_for_group()
        finally:
            self._signal_group(signal.SIGKILL)

    async def _wait_for_group(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while self._is_group_alive():
                    await asyncio.sleep(_POLL_SECONDS)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _is_group_alive(self) -> bool:
        """Zombies do not count: in a container, there may be nobody to reap them."""
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                is_member = os.getpgid(pid) == self._process.pid
                if is_member and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    return True
        return False
