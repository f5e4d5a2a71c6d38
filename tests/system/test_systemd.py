"""The units under a real systemd, installed by the steps in the docs."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from profiling_daemon.address import ARMNN_ADDRESS
from tests.docs import example
from tests.processes import ROOT, Classifier, require
from tests.reports import layer_counts
from tests.timelines import LAYERS
from tests.waiting import TIMEOUT, wait_until

pytestmark = [pytest.mark.xdist_group("systemd"), pytest.mark.timeout(400)]
SERVICES = sorted(path.name for path in ROOT.glob("systemd/*.service"))
DAEMON = "profiling-daemon.service"
NOBODY = "setpriv --reuid 65534 --regid 65534"


class Machine:
    def __init__(self, init):
        self.init = init
        self.enter = ["nsenter", "-t", str(init), "-a", "env", "-i", "PATH=/usr/local/bin:/usr/bin:/usr/sbin"]

    def sh(self, script, check=True):
        result = subprocess.run([*self.enter, "sh", "-ec", script], capture_output=True, text=True, timeout=2 * TIMEOUT)
        assert not (check and result.returncode), result.stderr
        return (result.stdout if check else result.stdout + result.stderr).strip()

    def show(self, key, unit=DAEMON):
        return self.sh(f"systemctl show --value -p {key} {unit}")

    def status(self):
        return json.loads(self.sh("profiling-daemon status --json"))


@pytest.fixture(scope="module")
def machine(classifier_path):
    require(os.geteuid() == 0 and shutil.which("systemctl"), "a systemd of our own needs root and the systemd package")
    hierarchy = subprocess.check_output(["findmnt", "-nt", "cgroup2", "-o", "TARGET"], text=True).split()[0]
    (cgroup := Path(hierarchy, f"profiling-daemon-test-{os.getpid()}")).mkdir()
    command = ["bash", Path(__file__).with_name("boot.sh"), cgroup, ROOT, classifier_path.parent]
    boot = psutil.Popen(command, stdin=subprocess.DEVNULL)
    try:
        [init] = wait_until(lambda: [child for child in boot.children() if child.name() == "systemd"])
        machine = Machine(init.pid)
        wait_until(lambda: machine.sh("systemctl is-system-running", check=False) == "running")
        steps = 'sudo() { "$@"; }; cd /run/checkout\n' + example("docs/service.md", "sh")
        with_our_network = ["nsenter", "-t", str(init.pid), "-m", "-p"]  # which pip needs
        result = subprocess.run([*with_our_network, "sh", "-ec", steps], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-1000:] + machine.sh("journalctl -n 30")
        yield machine
    finally:
        boot.kill()
        boot.wait()
        wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for directory, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(directory)


@pytest.fixture
def classifier(machine, processes):
    return lambda **options: Classifier(
        processes, [*machine.enter, *NOBODY.split(), "--clear-groups", "/run/programs/classifier"], **options
    )


@pytest.mark.parametrize("unit", SERVICES)
def test_units_are_valid_and_sandboxed(machine, unit):
    assert machine.sh(f"systemd-analyze verify --recursive-errors=no {unit}", check=False) == ""
    assert "Overall exposure" in machine.sh(f"systemd-analyze security --offline=true --threshold=20 {unit}")


def test_it_runs_unprivileged_with_a_status_line_and_sees_other_users_programs(machine, classifier, processes):
    program = classifier()
    assert machine.sh(f"stat -c %U /proc/{machine.show('MainPID')}") == "profiling-daemon"
    wait_until(lambda: machine.show("StatusText") == "runtimes: 1, clients: 0")
    program.run(10)
    watcher = processes.start([*machine.enter, "profiling-daemon", "watch", "--period", "100ms"])
    wait_until(lambda: all(text in watcher.out() for text in ("Inferences run  +10 ", "Resident memory", "CPU busy")))
    psutil.Process(watcher.pid).children()[0].terminate()
    watcher.wait(TIMEOUT)
    program.finish()


def test_the_sandbox_lets_it_see_a_wait_a_cgroup_and_another_users_busy_process(machine, classifier, processes):
    # Where cgroups v1 has the CPU controller, a booted machine would have mounted it.
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        controllers = line.split(":")[1]
        if "cpu" in controllers.split(","):
            machine.sh(f"mkdir /run/cpu; mount -t cgroup -o {controllers} none /run/cpu")
    machine.sh(f"systemctl restart {DAEMON}")
    program = classifier(timeline=1, size=32, pause_us=0)
    core = min(os.sched_getaffinity(0))
    os.sched_setaffinity(psutil.Process(program.pid).children()[0].pid, [core])
    rival = f"setpriv --reuid 12345 taskset -c {core} timeout 0.3 sha256sum /dev/zero"
    save = "profiling-daemon record --last 1m -o /tmp/waits --force; profiling-daemon dump /tmp/waits"

    def has_evidence():
        busy = processes.start([*machine.enter, *rival.split()])
        while busy.poll() is None:
            program.run(1)
        listing = machine.sh(save)
        return all(text in listing for text in ("Wait for a core = ", "Throttled time = ", "'sha256sum', pid"))

    wait_until(has_evidence)
    program.finish()


def test_only_the_group_may_connect_and_others_are_told_to_join_it(machine):
    assert "Join the group profiling-daemon" in machine.sh(
        f"{NOBODY} --clear-groups profiling-daemon run true", check=False
    )
    script = "cd /tmp; {} --groups profiling-daemon profiling-daemon run -o run.capture /run/programs/classifier {}"
    assert "conv1" in machine.sh(script.format(NOBODY, "--timeline 1 --inferences 5"))
    assert "conv1" in machine.sh("profiling-daemon report /tmp/run.capture --html /dev/stdout | cat")


@pytest.mark.parametrize(
    "upset",
    [
        f"systemctl restart {DAEMON}",
        f"systemctl stop {DAEMON} profiling-daemon.socket; systemctl start {DAEMON}",
        f"systemctl stop {DAEMON}; profiling-daemon status",
        f"systemctl kill -s KILL {DAEMON}",
        f"systemctl kill -s STOP {DAEMON}",
        f"systemctl restart profiling-daemon-keeper; systemctl restart {DAEMON}",
    ],
    ids=["restart", "stop and start", "socket activation", "SIGKILL", "watchdog", "keeper"],
)
def test_a_program_survives_and_is_profiled_again(machine, classifier, upset):
    if watchdog := "STOP" in upset:
        drop_in = f"/etc/systemd/system/{DAEMON}.d"
        machine.sh(f"mkdir {drop_in}; printf '[Service]\\nWatchdogSec=3\\n' >{drop_in}/short.conf")
        machine.sh(f"systemctl daemon-reload; systemctl restart {DAEMON}; rm -r {drop_in}")
    program, before = classifier(timeline=1), machine.show("MainPID")
    program.begin(300)
    machine.sh(upset)
    wait_until(lambda: machine.show("MainPID") not in (before, "0") and machine.show("ActiveState") == "active")
    program.wait()
    if watchdog:
        assert "Watchdog timeout" in machine.sh("journalctl -o cat")
        machine.sh(f"systemctl daemon-reload; systemctl restart {DAEMON}")

    save = "profiling-daemon record --last 1m -o /tmp/past --force; profiling-daemon report /tmp/past --json"
    earlier = layer_counts(json.loads(machine.sh(save)))
    program.run(4)  # so few that they fit the socket, however long the daemon is kept waiting
    program.finish()
    later = layer_counts(json.loads(machine.sh(save)))
    assert {layer: later[layer] - earlier.get(layer, 0) for layer in LAYERS} == dict.fromkeys(LAYERS, 4)


def test_the_daemons_memory_limit_does_not_reach_the_keeper(machine):
    keeper = "profiling-daemon-keeper.service"
    assert machine.show("MemoryMax") == str(1 << 30)
    assert machine.show("OOMPolicy") == "continue"
    assert machine.status()["keeper_pid"] == int(machine.show("MainPID", keeper))
    assert machine.show("ControlGroup", keeper) == f"/system.slice/{keeper}"
    assert [machine.show("MemoryMax", unit) for unit in (keeper, "system.slice")] == ["infinity"] * 2


def test_a_plug_in_can_be_given_devices_and_still_cannot_set_the_clock(machine):
    assert machine.show("ProtectClock") == "no"  # before systemd 252, it closes the list of devices
    allowed = set(machine.show("SystemCallFilter").split())
    assert "read" in allowed
    assert not allowed & {"adjtimex", "clock_adjtime", "clock_settime", "settimeofday"}


def test_the_sandboxed_keeper_has_room_for_one_users_crowd(machine, classifier, processes):
    drop_in = "/etc/systemd/system/profiling-daemon-keeper.service.d"
    restart = f"systemctl daemon-reload; systemctl restart profiling-daemon-keeper; systemctl restart {DAEMON}"
    machine.sh(f"mkdir {drop_in}; printf '[Service]\\nLimitNOFILE=128\\n' >{drop_in}/few.conf; {restart}")
    source = (
        "import os, socket; os.setuid(12345); crowd = [socket.socket(1) for _ in range(400)]; "
        f"[s.connect({ARMNN_ADDRESS.unix_name!r}) for s in crowd]; print('connected', flush=True); input()"
    )
    crowd = processes.start([*machine.enter, "python3", "-c", source], stdin=subprocess.PIPE)
    wait_until(crowd.out)
    program = classifier()
    wait_until(lambda: [r["uid"] for r in machine.status()["runtimes"] if r["state"] == "profiled"] == [65534])
    program.finish()
    crowd.communicate("\n")
    machine.sh(f"rm -r {drop_in}; {restart}")


def test_the_journal_has_the_right_priorities(machine):
    nonsense = (
        "import socket; s = socket.socket(1); s.connect('/run/profiling-daemon.sock'); s.send(b'?' * 99); s.recv(9)"
    )
    machine.sh(f'python3 -c "{nonsense}"')

    def priorities():
        entries = map(json.loads, machine.sh(f"journalctl -o json _SYSTEMD_UNIT={DAEMON}").splitlines())
        return {json.loads(entry["MESSAGE"])["event"]: entry["PRIORITY"] for entry in entries}

    assert wait_until(lambda: priorities().get("closed a client's connection")) == "4"
    assert priorities()["listening"] == "6"


def test_the_metrics_unit_serves_on_loopback(machine):
    machine.sh("systemctl enable --now profiling-daemon-metrics")
    scrape = "from urllib.request import urlopen; print(urlopen('http://127.0.0.1:9464/metrics').read())"
    wait_until(lambda: "profiling_daemon_up 1.0" in machine.sh(f'python3 -c "{scrape}"', check=False))
    machine.sh("systemctl disable --now profiling-daemon-metrics")
    assert machine.show("Result", "profiling-daemon-metrics") == "success"


def test_the_manuals_recipe_catches_a_services_slow_inference(machine):
    camera = """
import itertools, time
from profiling_daemon import Runtime
with Runtime() as runtime:
    for number in itertools.count(1):
        with runtime.span("frame"):
            time.sleep(0.005 if number % 100 else 0.3)
"""
    service, options = re.findall(r"```ini\n(.*?)```", (ROOT / "docs/service.md").read_text(), re.DOTALL)
    service = service.replace("/opt/camera/venv", "/opt/profiling-daemon") + "WorkingDirectory=/opt"
    options = options.replace("--keep", "--after 0s --keep")
    spikes = "profiling-daemon-spikes.service"
    machine.sh(f"cd /etc/systemd/system; mkdir {spikes}.d; echo '{options}' >{spikes}.d/override.conf")
    machine.sh(f"echo '{camera}' >/opt/camera.py; echo '{service}' >/etc/systemd/system/camera.service")
    machine.sh(f"systemctl daemon-reload; systemctl enable --now {spikes}; systemctl start camera")
    log = f"journalctl -o cat -u {spikes}"
    wait_until(lambda: re.search("Saved|error", machine.sh(log)))
    found = re.search(r"frame took .+ Saved (/\S+)", machine.sh(log))
    assert found, machine.sh(log)
    machine.sh(f"systemctl disable --now {spikes}; systemctl stop camera")
    assert machine.show("Result", spikes) == "success"
    report = f"profiling-daemon report {found[1]}"
    assert "frame" in machine.sh(f"{NOBODY} --groups profiling-daemon {report}")
    assert "Permission denied" in machine.sh(f"{NOBODY} --clear-groups {report}", check=False)
