"""The real programs that tests start. None outlives its test."""

import contextlib
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from protocol import extension as x
from tests import warm_start
from tests.peers import RawClient
from tests.waiting import TIMEOUT, wait_until

ROOT = Path(__file__).parent.parent
CLI = [sys.executable, "-m", "profiling_daemon"]
FAULTS = ("a fault in the daemon", "holding a runtime after a fault in the daemon")


def require(condition, reason):
    """CI installs everything, so there a missing part is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def cli(*args, status=0, prefix=(), **options):
    words = list(map(str, args))
    if warm_start.can_start(words) and not prefix and not options:
        result = _run_in_a_fork(words)
    else:
        result = subprocess.run([*prefix, *CLI, *words], capture_output=True, text=True, timeout=4 * TIMEOUT, **options)
    assert "Traceback" not in result.stderr
    assert result.returncode == status, result.stderr
    return result


def _run_in_a_fork(words):
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        fork = warm_start.Fork(words, out, err)
        try:
            status = fork.wait(4 * TIMEOUT)
        finally:
            fork.kill()
        return subprocess.CompletedProcess(words, status, out.read_text(), err.read_text())


def cli_json(*args, **options):
    return json.loads(cli(*args, "--json", **options).stdout)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def limit(kind, amount):
    """For `preexec_fn`."""
    return lambda: resource.setrlimit(kind, (amount, amount))


class Processes:
    """Keepers and the daemons of `run` detach, so what a test started is found by a mark in its environment."""

    def __init__(self, home):
        self.home = home
        self.daemons = []
        self._started = []
        self._numbers = itertools.count()

    def start(self, command, warm=True, **options):
        """Its `out` and `err` return what it has printed so far. With `warm`, our command may start as a fork."""
        out, err = (self.home / f"output-{next(self._numbers)}" for _ in range(2))
        words = list(map(str, command))
        program, arguments = words[: len(CLI)], words[len(CLI) :]
        with out.open("w") as stdout, err.open("w") as stderr:
            is_plain = program == CLI and options.keys() <= {"start_new_session"}
            if warm and is_plain and warm_start.can_start(arguments):
                process = warm_start.Fork(arguments, out, err, **options)
            else:
                process = subprocess.Popen(words, **{"stdout": stdout, "stderr": stderr, "text": True, **options})
        process.out, process.err = out.read_text, err.read_text
        self._started.append(process)
        return process

    def cli(self, *args, **options):
        return self.start([*CLI, *args], **options)

    def python(self, source, **options):
        return self.start([sys.executable, "-c", source], **options)

    def descendants(self):
        found = psutil.process_iter(["environ"])
        ours = [p for p in found if (p.info["environ"] or {}).get("XDG_RUNTIME_DIR") == str(self.home)]
        forks = warm_start.running(self.home)  # /proc shows their environment as it was before the fork
        ours += [process for process in psutil.process_iter() if process.pid in forks]
        return [process for process in ours if process.pid != os.getpid() and alive(process.pid)]

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate() if process.stdin and not process.stdin.closed else process.wait()
        while left := self.descendants():
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        faults = [line for daemon in self.daemons for line in daemon.log() if line["event"] in FAULTS]
        assert not faults, faults


class Namespace:
    def __init__(self, processes, inside=None):
        """Namespaces that are to be linked must share a user namespace, so one is made `inside` the other."""
        mapped = os.geteuid() != 0
        unshare = ["unshare", "-rn" if mapped and not inside else "-n"]
        script = "ip link set lo up; echo made; exec sleep infinity"
        holder = processes.start([*(inside.command() if inside else ()), *unshare, "sh", "-c", script])
        wait_until(lambda: holder.out() or holder.poll() is not None)
        require(holder.out(), f"cannot make a network namespace: {holder.err()}")
        self.pid = holder.pid
        self._enter = ["nsenter", "-t", str(holder.pid), "-n", *(["-U", "--preserve-credentials"] if mapped else [])]

    def command(self, *words):
        return [*self._enter, *map(str, words)]


class Daemon:
    """In a namespace it serves Arm NN's socket, and otherwise one in the test's directory."""

    def __init__(self, processes, *args, namespace=None, config=None, **options):
        self.address = f"unix:{processes.home}/clients"
        self._processes, self._options, self._runs = processes, options, []
        self._command = [*CLI, "serve", "--listen", self.address, *args]
        if namespace:
            self._command = namespace.command(*self._command, "--runtime-socket", "unix:@gatord_namespace")
        self._command += ["--runtime-socket", f"unix:{processes.home}/runtimes"]
        if config:
            (path := processes.home / "config.toml").write_text(config)
            self._command += ["--config", path]
        processes.daemons.append(self)

    def start(self):
        self.process = process = self._processes.start(self._command, start_new_session=True, **self._options)
        self._runs.append(process)
        wait_until(lambda: '"listening"' in process.err() or process.poll() is not None)
        assert process.poll() is None, process.err()
        return self

    def stop(self, number=signal.SIGTERM):
        """Signals the whole process group, as a terminal does."""
        os.killpg(self.process.pid, number)
        return self.process.wait(TIMEOUT)

    def restart(self, number=signal.SIGTERM):
        self.stop(number)
        return self.start()

    def log(self, event=None):
        lines = [line for run in self._runs for line in run.err().splitlines(keepends=True)]
        entries = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]
        return [entry for entry in entries if event in (None, entry["event"])]

    def status(self):
        with RawClient(self._processes.home / "clients", x.StatusRequest()) as client:
            return client.expect(x.Status).document

    def runtimes(self, count, **having):
        """Waits until that many runtimes match, and returns their status."""

        def matching():
            found = [r for r in self.status()["runtimes"] if having.items() <= r.items()]
            return len(found) == count and [found]

        return wait_until(matching)[0]


class Classifier:
    """The example program, which runs inferences when told to."""

    def __init__(self, processes, command, **options):
        options = {"interactive": 1, "size": 8, "pause_us": 2000, **options}
        words = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
        self.process = processes.start([*command, *words], stdin=subprocess.PIPE)
        self.pid = self.process.pid
        self._lines = 0
        self.wait()

    def load(self):
        """Lets a program that was started with `wait_to_load` go on."""
        print(file=self.process.stdin, flush=True)
        self.wait()

    def begin(self, count):
        print(count, file=self.process.stdin, flush=True)

    def wait(self):
        self._lines += 1
        wait_until(lambda: self.process.out().count("\n") >= self._lines or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.err()

    def run(self, count):
        self.begin(count)
        self.wait()

    def run_in_step(self, count, daemon):
        """Runs each inference once the daemon has read from the last, so that Arm NN drops no timeline packet."""
        for _ in range(count):
            before = self._timeline_bytes(daemon)
            self.run(1)
            wait_until(lambda before=before: self._timeline_bytes(daemon) != before)

    def _timeline_bytes(self, daemon):
        return [runtime["timeline_bytes"] for runtime in daemon.status()["runtimes"] if runtime["pid"] == self.pid]

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(TIMEOUT) == 0, self.process.err()
