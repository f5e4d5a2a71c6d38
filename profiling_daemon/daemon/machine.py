"""Describes the machine that the daemon runs on, so that a capture says where it was measured."""

import os
import re
from collections import Counter
from pathlib import Path

from protocol.extension import Machine

_ARM_LTD = 0x41  # as an implementer
_ARM_PARTS = {
    0xC07: "Cortex-A7",
    0xC09: "Cortex-A9",
    0xC0F: "Cortex-A15",
    0xD03: "Cortex-A53",
    0xD04: "Cortex-A35",
    0xD05: "Cortex-A55",
    0xD07: "Cortex-A57",
    0xD08: "Cortex-A72",
    0xD09: "Cortex-A73",
    0xD0A: "Cortex-A75",
    0xD0B: "Cortex-A76",
    0xD0C: "Neoverse-N1",
    0xD0D: "Cortex-A77",
    0xD40: "Neoverse-V1",
    0xD41: "Cortex-A78",
    0xD42: "Cortex-A78AE",
    0xD44: "Cortex-X1",
    0xD46: "Cortex-A510",
    0xD47: "Cortex-A710",
    0xD48: "Cortex-X2",
    0xD49: "Neoverse-N2",
    0xD4B: "Cortex-A78C",
    0xD4D: "Cortex-A715",
    0xD4E: "Cortex-X3",
    0xD4F: "Neoverse-V2",
    0xD80: "Cortex-A520",
    0xD81: "Cortex-A720",
    0xD82: "Cortex-X4",
    0xD84: "Neoverse-V3",
    0xD85: "Cortex-X925",
    0xD87: "Cortex-A725",
    0xD8E: "Neoverse-N3",
}
_IMPLEMENTERS = {
    _ARM_LTD: "Arm",
    0x42: "Broadcom",
    0x43: "Cavium",
    0x46: "Fujitsu",
    0x48: "HiSilicon",
    0x4E: "NVIDIA",
    0x51: "Qualcomm",
    0x61: "Apple",
    0xC0: "Ampere",
}
_ARM_CORE = re.compile(
    r"^CPU implementer\s*: 0x([0-9a-f]+)$.*?^CPU part\s*: 0x([0-9a-f]+)$", re.MULTILINE | re.DOTALL
)
_MODEL_NAME = re.compile(r"^model name\s*:(.*)$", re.MULTILINE)


def describe_machine(cpu: str) -> Machine:
    """The machine as it is now: a host often gets its name after its services have started."""
    system = os.uname()
    kernel = f"{system.sysname} {system.release} {system.machine}"
    return Machine(system.nodename, cpu, os.cpu_count() or 0, kernel)


def cpu_model(cpuinfo: str) -> str:
    """Names the CPU in the text of /proc/cpuinfo. Empty if that does not tell.

    Arm's cores come as numbers, and one chip may mix several kinds. Where they have a `model name`
    at all, it gives only the architecture.
    """
    kinds = Counter(
        _arm_core(int(implementer, 16), int(part, 16))
        for implementer, part in _ARM_CORE.findall(cpuinfo)
    )
    if len(kinds) > 1:
        return " + ".join(f"{count} x {name}" for name, count in kinds.items())
    if kinds:
        return next(iter(kinds))
    model_name = _MODEL_NAME.search(cpuinfo)
    return " ".join(model_name[1].split()) if model_name else ""


def _arm_core(implementer: int, part: int) -> str:
    if implementer == _ARM_LTD and part in _ARM_PARTS:
        return _ARM_PARTS[part]
    maker = _IMPLEMENTERS.get(implementer, f"implementer {implementer:#04x}")
    return f"{maker} part {part:#05x}"


def read_cpu_model() -> str:
    """Call it before any runtime is being read: with many cores, the kernel is slow to answer."""
    try:
        return cpu_model(Path("/proc/cpuinfo").read_text(errors="replace"))
    except OSError:
        return ""
