"""A capture says what was measured, and on which machine."""

import os
import shlex
import socket

import pytest

from profiling_daemon.client.capture import read_stream
from profiling_daemon.daemon.machine import cpu_model
from tests.processes import cli
from tests.recorded import RECORDINGS
from tests.reports import record, report_of, stop


def arm_cores(*parts, implementer="0x41", extra=""):
    return "".join(
        f"processor\t: {number}\n{extra}BogoMIPS\t: 48.00\nFeatures\t: fp asimd\nCPU implementer\t: {implementer}\n"
        f"CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {part}\nCPU revision\t: 3\n\n"
        for number, part in enumerate(parts)
    )


@pytest.mark.parametrize(
    ("cpuinfo", "model"),
    [
        ("processor\t: 0\nmodel\t\t: 85\nmodel name\t: Intel(R) Xeon(R)  CPU\n\n" * 2, "Intel(R) Xeon(R) CPU"),
        (arm_cores(*["0xd08"] * 4) + "Model\t\t: Raspberry Pi 4 Model B\n", "Cortex-A72"),
        (arm_cores(*["0xd05"] * 4, *["0xd0b"] * 2), "4 x Cortex-A55 + 2 x Cortex-A76"),
        (arm_cores("0xd42", extra="model name\t: ARMv8 Processor rev 1 (v8l)\n"), "Cortex-A78AE"),
        (arm_cores("0x004", implementer="0x4e"), "NVIDIA part 0x004"),
        (arm_cores("0xd08", implementer="0x99"), "implementer 0x99 part 0xd08"),
        ("processor\t: 0\nhart\t\t: 0\n", ""),
    ],
    ids=["x86", "one kind", "big.LITTLE", "a useless model name", "another maker", "an unknown maker", "none"],
)
def test_the_cpu_is_named(cpuinfo, model):
    assert cpu_model(cpuinfo) == model


def test_run_saves_its_command_and_other_clients_see_only_the_machine(daemon, processes, home):
    other = record(processes)
    command = ["true", "--token", "open sesame"]
    cli("run", "-o", "kept", "--", *command, os.fsdecode(b"caf\xe9"))
    origin = report_of(home / "kept")["origin"]
    assert shlex.split(origin["command"]) == [*command, "caf\\udce9"]
    assert (origin["host"], origin["cores"]) == (socket.gethostname(), os.cpu_count())
    assert os.uname().release in origin["kernel"]
    assert origin["cpu"]
    assert stop(other)["origin"] == {**origin, "command": None}
    assert b"sesame" not in b"".join(read_stream(other.path))


def test_run_can_hide_its_command(daemon, home):
    cli("run", "-o", "kept", "--hide-command", "--", "true", "sesame")
    assert report_of(home / "kept")["origin"]["command"] is None
    assert b"sesame" not in b"".join(read_stream(home / "kept"))


@pytest.mark.parametrize("name", ["version-1.capture", "conv.pipe"])
def test_a_file_that_does_not_tell_has_nulls(name):
    assert report_of(RECORDINGS / name)["origin"] == dict.fromkeys(["host", "cpu", "cores", "kernel", "command"])
