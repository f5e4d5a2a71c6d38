"""Starts our command as a fork of a process that has already imported it.

Most tests start it at least once, and importing takes most of each start. A fork runs the same code in a
process of its own. A start that needs more, such as a namespace, a limit or a pipe, gets a new interpreter.
"""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys

# The commands that may start as a fork. The others start programs, which would inherit from it, or need a terminal.
COMMANDS = {"serve", "record", "watch", "counters", "status", "metrics", "report", "diff", "export", "dump", "certs"}
_PRELOADED = ["daemon.serve", "exports.page", "exports.table", "exports.trace"]
_PRELOADED += [f"cli.{name}" for name in ("app", "loop", *sorted(COMMANDS - {"counters"}))]
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ")  # prefixes of the variables that a fork would not heed

_context = multiprocessing.get_context("forkserver")
_variables_at_start = None


def enable():
    """Starts the process that is forked. Benchmarks do not, since they measure memory and starts."""
    global _variables_at_start
    _variables_at_start = _start_variables()
    _context.set_forkserver_preload([__name__, *(f"profiling_daemon.{name}" for name in _PRELOADED)])
    multiprocessing.forkserver.ensure_running()


def can_start(arguments):
    return bool(arguments) and arguments[0] in COMMANDS and _start_variables() == _variables_at_start


def running(home):
    """The pids of one test's forks that have not ended."""
    return {process.pid for process in _context.active_children() if process.name == str(home)}


def _start_variables():
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}


class Fork:
    """As much of a `subprocess.Popen` as the tests use. `out` and `err` are the paths of files."""

    stdin = None

    def __init__(self, arguments, out, err, start_new_session=False):
        self.args = arguments
        setting = (dict(os.environ), out, err, start_new_session)
        home = os.environ["XDG_RUNTIME_DIR"]
        self._process = _context.Process(name=home, target=_run, args=(arguments, *setting))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self._process.kill()


def _run(arguments, environment, out, err, start_new_session):
    from profiling_daemon.cli import main, serve

    # `serve` replaces itself with a new interpreter to save memory, which would undo the warm start.
    serve.become_daemon = lambda flags: sys.exit(serve.serve(flags))
    gc.freeze()  # or the collector would walk, and so copy, all that was imported
    if start_new_session:
        os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for stream, path in ((sys.stdout, out), (sys.stderr, err)):
        with open(path, "w") as file:
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = ["profiling-daemon", *arguments]
    main()
