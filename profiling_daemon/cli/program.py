"""The program under `run`: starts it, passes signals on to it, and waits for it.

It stays in our process group, so the terminal and the shell treat it as they would without us. A
signal to the group therefore reaches it directly, and only one sent to us alone must be passed on.

Linux does not say which kind a signal was. So a third process in the group, the witness, collects
its own signals. One that it got too was sent to the group:

    Ctrl-C          we, the witness and the program get SIGINT    nothing to do
    kill OUR_PID    only we get SIGTERM                           we send it to the program
"""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess

from profiling_daemon.cli.executable import NotStartedError
from profiling_daemon.cli.inheritance import Inheritance

STOPPING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
PASSED_ON = STOPPING | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}

# `timeout` and systemd signal us first, and the other processes a moment later.
_SETTLING_SECONDS = 0.05
_PR_SET_CHILD_SUBREAPER = 36
_WITNESS = """
import signal, sys
for question in sys.stdin:
    print(*(int(signal.sigwait([number])) for number in signal.sigpending()), flush=True)
"""


class Program:
    """Starts a command, with `variables` added to the environment that it inherits."""

    def __init__(
        self, command: list[str], inheritance: Inheritance, variables: dict[str, str]
    ) -> None:
        self.ended = asyncio.Event()
        self.told_to_stop = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._received: set[int] = set()
        # Adopt the program's orphans, so that they stay our descendants and are recorded.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._witness = _Witness()
            self._start(command, inheritance, variables)
            for number in PASSED_ON:
                self._loop.add_signal_handler(number, self._receive, number)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._loop.run_in_executor(None, self._reap).add_done_callback(self._end)

    @property
    def returncode(self) -> int:
        """Its exit status, or minus the signal that ended it. Read this once it has ended."""
        return self._process.returncode

    def _start(
        self, command: list[str], inheritance: Inheritance, variables: dict[str, str]
    ) -> None:
        # The program will miss these even if they were sent to the group, as it does not exist yet.
        too_early = signal.sigpending() & PASSED_ON
        try:
            self._process = subprocess.Popen(
                command,
                env=inheritance.environment | variables,
                close_fds=False,
                restore_signals=False,
                preexec_fn=inheritance.restore_signals,
            )
        except OSError as error:
            self._witness.close()
            raise NotStartedError.from_error(command[0], error) from None
        for number in too_early:
            os.kill(self._process.pid, number)

    def _reap(self) -> None:
        """Waits for the program, and meanwhile for any orphan that falls to us."""
        while True:
            pid, status = os.wait()
            if pid == self._process.pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                return

    def _end(self, _: object) -> None:
        self._witness.close()
        self.ended.set()

    def _receive(self, number: int) -> None:
        if number in STOPPING:
            self.told_to_stop.set()
        if not self._received:
            self._loop.call_later(_SETTLING_SECONDS, self._pass_on)
        self._received.add(number)

    def _pass_on(self) -> None:
        received = self._received
        self._received = set()
        if self._process.returncode is not None:
            return
        sent_to_group = self._witness.take(received)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            has_left_group = os.getpgid(self._process.pid) != os.getpgrp()
            missed = received if has_left_group else received - sent_to_group
            for number in missed:
                os.kill(self._process.pid, number)


class _Witness:
    """A process that notes the signals sent to our group.

    Start it with every signal blocked. It ends when its input closes, so it cannot outlive us.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()
        # Under this name, a `pkill` that is meant for us does not match it.
        command = ["/proc/self/exe", "-I", "-S", "-c", _WITNESS]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def take(self, numbers: set[int]) -> set[int]:
        """Returns those of these signals that it has had since it was last asked about them.

        A witness that was killed reports no more.
        """
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
            self._seen.update(map(int, self._process.stdout.readline().split()))
        taken = self._seen & numbers
        self._seen -= taken
        return taken

    def close(self) -> None:
        with self._process:
            self._process.kill()
