"""Finds the temperature sensors in sysfs: those of hwmon chips, and thermal zones.

psutil cannot do this: it drops the zones once any chip exists, and loses every sensor when one
answers EAGAIN.
"""

from dataclasses import dataclass
from pathlib import Path

from profiling_daemon.backends.readings import read_proc
from profiling_daemon.service.catalog import unique_name


@dataclass(frozen=True, slots=True)
class _Sensor:
    chip: str
    label: str
    path: Path  # of its reading


def read_number(path: Path) -> int | None:
    """Reads a sensor's file. Returns None if the device is asleep, broken or gone."""
    try:
        return int(read_proc(str(path)))
    except (OSError, ValueError):
        return None


def find_thermometers(sysfs: Path) -> dict[str, Path]:
    """Returns each sensor's file of millidegrees, by a unique name.

    A sensor that does not answer now is listed too, since a GPU's wakes with the GPU. Names that
    repeat are numbered in a fixed order, because dashboards depend on them: sensors that answer
    come first, and chips come before zones.
    """
    answering: dict[str, list[_Sensor]] = {}  # by chip
    silent = []
    for sensor in [*_chip_sensors(sysfs), *_zones(sysfs)]:
        if read_number(sensor.path) is None:
            silent.append(sensor)
        else:
            answering.setdefault(sensor.chip, []).append(sensor)
    found: dict[str, Path] = {}
    for sensors in [*answering.values(), silent]:
        for sensor in sensors:
            name = f"{sensor.chip} {sensor.label}".strip()
            found[unique_name(name, found)] = sensor.path
    return found


def _chip_sensors(sysfs: Path) -> list[_Sensor]:
    chips = sysfs / "class/hwmon"
    inputs = [
        *chips.glob("hwmon*/temp*_input"),
        *chips.glob("hwmon*/device/temp*_input"),  # where old drivers put them
    ]
    sensors = []
    for path in sorted(inputs, key=lambda path: str(path).removesuffix("_input")):
        # Resolve the link, because another chip may be given the number of one that is unplugged.
        directory = path.parent.resolve()
        chip = _read_name(directory / "name") or directory.name
        label = _read_name(directory / path.name.replace("_input", "_label"))
        sensors.append(_Sensor(chip, label, directory / path.name))
    return sensors


def _zones(sysfs: Path) -> list[_Sensor]:
    """Finds the thermal zones, except those that the kernel also shows as a chip.

    It makes one chip for each type of zone, under the first zone of that type.
    """
    directories = sorted(sysfs.glob("class/thermal/thermal_zone*"))
    types = {
        directory: _read_name(directory / "type") or directory.name for directory in directories
    }
    shown_as_chips = {
        types[directory] for directory in directories if any(directory.glob("hwmon*/temp*_input"))
    }
    return [
        _Sensor(kind, "", directory / "temp")
        for directory, kind in types.items()
        if kind not in shown_as_chips
    ]


def _read_name(path: Path) -> str:
    try:
        return read_proc(str(path)).decode(errors="replace").strip()
    except OSError:
        return ""
