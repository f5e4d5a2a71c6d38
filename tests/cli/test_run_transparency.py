"""A program under `run` or `exec` fares as it does under `env`, which simply becomes it."""

import os
import pty
import resource
import select
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.processes import CLI, limit
from tests.waiting import TIMEOUT, wait_until

RUN = [*CLI, "run", "--"]
EXEC = [*CLI, "exec", "--"]
SPAN = "import profiling_daemon\nruntime = profiling_daemon.Runtime()\nwith runtime.span('quick'): pass\n"
# Names each signal as it comes, and ends at SIGALRM. It takes them one by one, so that two are not merged into one.
LISTENER = """
import signal
numbers = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while (number := signal.sigwait(numbers)) != signal.SIGALRM:
    print(number.name, flush=True)
"""
SLEEPER = "import os, signal; print('ready', os.getpid(), '.', flush=True); signal.pause()"

pytestmark = pytest.mark.usefixtures("daemon")
either = pytest.mark.parametrize("wrapper", [["env"], RUN], ids=["env", "run"])


def under_each(command, prefix=(), **options):
    """What the command prints, and its status, which must be the same under `env`, `run` and `exec`."""
    results = []
    for wrapper in (["env"], RUN, EXEC):
        result = subprocess.run([*prefix, *wrapper, *command], capture_output=True, timeout=TIMEOUT, **options)
        assert b"Traceback" not in result.stderr
        results.append((result.stdout, result.returncode))
    assert results[1:] == [results[0]] * 2
    return results[0]


class Terminal:
    """An interactive bash, with job control, on a terminal of its own."""

    def __init__(self, processes):
        self._leader, follower = pty.openpty()
        self._unread = ""
        command = ["env", "--default-signal", "PS1=prompt>", "TERM=dumb", "HISTFILE=", "setsid", "--ctty"]
        command += ["bash", "--norc", "--noediting", "-i"]
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], follower)
        processes.start(command, preexec_fn=limit(resource.RLIMIT_CORE, 0), **streams)
        os.close(follower)
        self.expect("prompt>")
        self.type("stty -echo\n")
        self.expect("prompt>")

    def type(self, keys):
        os.write(self._leader, keys.encode())

    def expect(self, text):
        """Returns what was shown before it."""
        while text not in self._unread:
            assert select.select([self._leader], [], [], TIMEOUT)[0], self._unread
            self._unread += os.read(self._leader, 65536).decode(errors="replace")
        before, _, self._unread = self._unread.partition(text)
        return before

    def close(self):
        os.close(self._leader)


@pytest.fixture
def terminal(processes):
    opened = Terminal(processes)
    yield opened
    opened.close()


def python(wrapper, source, home):
    (home / "script.py").write_text(source)
    return shlex.join([*wrapper, sys.executable, "script.py"])


def test_the_status_survives_an_ignored_sigchld():
    assert under_each(["sh", "-c", "exit 7"], ["env", "--ignore-signal=CHLD"]) == (b"", 7)


@pytest.mark.parametrize(
    "prefix",
    [
        ["env", "--default-signal"],
        ["env", "--ignore-signal=HUP,INT,QUIT,TERM,CHLD,USR1,TSTP", "--block-signal=TERM,USR2,PIPE,CHLD"],
        ["sh", "-c", 'trap "" PIPE XFSZ; "$@"; exit', "sh"],
    ],
    ids=["default", "ignored and blocked", "SIGPIPE ignored"],
)
def test_ignored_and_blocked_signals_are_inherited(prefix):
    masks, _ = under_each(["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"], prefix)
    assert masks.count(b"\n") == 2


@pytest.mark.parametrize("redirections", ["7</dev/null", "<&- 2>&-", "<&- >&- 2>&-"])
def test_descriptors_are_inherited_and_none_is_added(home, redirections):
    source = "import os; fds = [n for n in range(99) if os.path.exists(f'/proc/self/fd/{n}')]\n"
    source += "print(fds, file=open('listed', 'a'))"
    result = under_each([sys.executable, "-c", source], ["sh", "-c", f'exec "$@" {redirections}', "sh"])
    under_env, under_run, under_exec = (home / "listed").read_text().splitlines()
    assert (result, under_run, under_exec) == ((b"", 0), under_env, under_env)


@pytest.mark.parametrize(
    ("words", "gained"),
    [
        ("run --no-adapters", "RUN TIMELINE"),
        ("run", "RUN TIMELINE DEPENDENCIES PYTHONPATH"),
        ("exec", "DEPENDENCIES PYTHONPATH"),
        ("exec --timeline", "TIMELINE DEPENDENCIES PYTHONPATH"),
    ],
)
def test_the_environment_gains_only_our_variables(words, gained):
    left_out = (b"LC_", b"LANG", b"PYTHONPATH")
    given = {name: value for name, value in os.environb.items() if not name.startswith(left_out)}
    given[b"ODD"] = b"\xff=\n"
    printed = subprocess.check_output([*CLI, *words.split(), "--", "env", "-0"], env=given)
    found = dict(entry.split(b"=", 1) for entry in printed.split(b"\0")[:-1])
    assert given.items() <= found.items()
    added = {name.decode().removeprefix("PROFILING_DAEMON_") for name in found.keys() - given.keys()}
    assert added == set(gained.split())
    assert found.get(b"PROFILING_DAEMON_TIMELINE", b"1") == b"1"


def test_exec_keeps_its_process_id(processes):
    process = processes.start([*EXEC, "sh", "-c", "echo $$"])
    assert (process.wait(TIMEOUT), process.out(), process.err()) == (0, f"{process.pid}\n", "")


def test_a_units_command_keeps_the_sigpipe_that_systemd_ignores():
    as_systemd_does = ["sh", "-c", 'trap "" PIPE; SYSTEMD_EXEC_PID=$$ exec "$@"', "sh"]
    assert under_each(["sh", "-c", "kill -PIPE $$; echo alive"], as_systemd_does) == (b"alive\n", 0)


def test_nested_runs_each_add_a_token():
    printed = subprocess.run([*RUN, *RUN, "printenv", "PROFILING_DAEMON_RUN"], capture_output=True, check=True).stdout
    assert len(set(printed.split())) == 2


@pytest.mark.parametrize(("name", "status"), [("missing", 127), ("plain", 126), ("./orphan", 127), ("/", 126)])
def test_a_program_that_cannot_start_gives_the_same_status(home, name, status):
    (home / "plain").touch()
    (home / "orphan").write_text("#!/no/such/interpreter\n")
    (home / "orphan").chmod(0o755)
    assert under_each([name], ["env", f"PATH={home}:/usr/bin:/bin"]) == (b"", status)


@either
@pytest.mark.parametrize("start", ["", "import os; os.setpgid(0, 0)"], ids=["in our group", "in its own"])
def test_each_signal_arrives_once_whether_sent_to_the_group_or_the_process(processes, wrapper, start):
    process = processes.start([*wrapper, sys.executable, "-c", start + LISTENER], process_group=0)
    expected = ["ready"]
    wait_until(process.out)

    def send(kill, number):
        kill(process.pid, number)
        expected.append(number.name)
        wait_until(lambda: len(process.out().split()) >= len(expected))

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        send(os.killpg, number)
        send(os.kill, signal.SIGUSR1)  # once this is through, `run` has dealt with the signal before it
        send(os.kill, number)
    process.send_signal(signal.SIGALRM)
    assert (process.wait(TIMEOUT), process.out().split()) == (0, expected)


@either
def test_ctrl_c_ends_a_shell_loop(terminal, home, wrapper):
    loop = f"for i in 1 2; do {python(wrapper, SLEEPER, home)}; echo went on; done"
    terminal.type(shlex.join(["bash", "-c", loop]) + "\n")
    terminal.expect("ready")
    terminal.type("\x03")
    assert "went on" not in terminal.expect("prompt>")


@either
def test_a_loop_goes_on_if_the_program_handles_ctrl_c(terminal, home, wrapper):
    source = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('ready'); signal.sigwait([2])"
    terminal.type(shlex.join(["bash", "-c", python(wrapper, source, home) + "; echo went on $?"]) + "\n")
    terminal.expect("ready")
    terminal.type("\x03")
    assert "went on 0" in terminal.expect("prompt>")


def test_ctrl_backslash_ends_the_program_and_the_report_follows(terminal, home):
    terminal.type(python(RUN, SPAN + "runtime.close()\n" + SLEEPER, home) + "; echo status $?\n")
    terminal.expect("ready")
    terminal.type("\x1c")
    shown = terminal.expect("prompt>")
    assert "quick: 1 inference" in shown
    assert "status 131" in shown


@either
def test_ctrl_z_stops_the_job_and_fg_gives_it_the_terminal_again(terminal, home, wrapper):
    source = "import os; print('ready', os.getpid(), '.'); raise SystemExit(int(input()))"
    terminal.type(python(wrapper, source, home) + "\n")
    terminal.expect("ready")
    program = psutil.Process(int(terminal.expect(".")))
    terminal.type("\x1a")
    assert "Stopped" in terminal.expect("prompt>")
    wait_until(lambda: program.status() == psutil.STATUS_STOPPED)
    terminal.type("fg; echo status $?\n")
    wait_until(lambda: program.status() != psutil.STATUS_STOPPED)
    terminal.type("7\n")
    assert "status 7" in terminal.expect("prompt>")


def test_the_status_survives_a_report_that_cannot_be_printed():
    command = [sys.executable, "-c", SPAN + "raise SystemExit(7)"]
    assert under_each(command, ["sh", "-c", 'exec "$@" >/dev/full', "sh"]) == (b"", 7)
