"""Boards' sensors, in a copy of sysfs's layout."""

import errno
import glob
import os
from pathlib import Path

import psutil
import pytest

from profiling_daemon.backends.sensors import SensorContext
from profiling_daemon.service.context import CounterRegistry
from tests.waiting import wait_until


def write(directory, **files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(f"{text}\n")
    return directory


def zone(sysfs, number, kind, temp):
    return write(sysfs / f"class/thermal/thermal_zone{number}", type=kind, temp=temp)


def chip(sysfs, number, name, parent=None, **files):
    directory = write((parent or sysfs / f"devices/{name}") / f"hwmon{number}", name=name, **files)
    (write(sysfs / "class/hwmon") / directory.name).symlink_to(directory)
    return directory


def sampler(sysfs):
    """Returns a function that reads every sensor afresh: real values by device."""
    context, registry = SensorContext(sysfs), CounterRegistry()
    context.register_counters(registry)
    directory = registry.directory()
    devices = {device.uid: device.name for device in directory.devices}
    counters = {uid: counter for counter in directory.counters for uid in counter.uids}
    assert {counter.name for counter in directory.counters} <= {"Temperature", "CPU frequency"}

    def sample():
        context.activate_counters(1000, list(counters))
        [report] = wait_until(lambda: list(context.report_counter_values()))
        return {devices[counters[uid].device]: n * counters[uid].multiplier for uid, n in report.values.items()}

    return sample


@pytest.fixture
def sysfs(home):
    return home / "sys"


@pytest.fixture(params=[errno.EAGAIN, errno.EIO, "N/A", "", "nan", -274000, 1 << 40, None], ids=repr)
def spoil(request, monkeypatch):
    """Makes a file answer with an error or with garbage, or vanish. Writing to it mends it."""
    fault, read = request.param, os.read

    def failing_read(fd, size):
        if (data := read(fd, size)) == b"fails":
            raise OSError(fault, os.strerror(fault))
        return data

    if fault in (errno.EAGAIN, errno.EIO):
        monkeypatch.setattr(os, "read", failing_read)
        return lambda path: path.write_text("fails")
    return Path.unlink if fault is None else lambda path: path.write_text(str(fault))


def test_zones_stand_beside_chips_and_none_is_shown_twice(sysfs):
    chip(sysfs, 0, "nvme", temp1_input=35000, temp1_label="Composite")
    zone(sysfs, 0, "gpu-thermal", 41000)
    chip(sysfs, 1, "cpu_thermal", zone(sysfs, 1, "cpu-thermal", 48500), temp1_input=48500, temp2_input=50000)
    zone(sysfs, 2, "cpu-thermal", 50000)
    write(sysfs / "devices/system/cpu/cpu0/cpufreq", scaling_cur_freq=1800000)
    expected = {"nvme Composite": 35, "gpu-thermal": 41, "cpu_thermal": 48.5, "cpu_thermal_2": 50, "cpu": 1.8e9}
    assert sampler(sysfs)() == expected


def test_a_sensor_that_is_bad_at_the_start_costs_only_itself_until_it_answers(sysfs, spoil):
    spoil(bad := zone(sysfs, 0, "gpu", 0) / "temp")
    zone(sysfs, 1, "soc", 40000)
    sample = sampler(sysfs)
    assert sample() == {"soc": 40}
    bad.write_text("55000")
    assert sample() == {"gpu": 55, "soc": 40}


def test_a_sensor_that_goes_bad_costs_only_itself_and_no_other_takes_its_name(sysfs, spoil):
    first = chip(sysfs, 0, "nvme", temp1_input=30000)
    chip(sysfs, 1, "nvme", temp1_input=60000)
    sample = sampler(sysfs)
    spoil(first / "temp1_input")
    assert sample() == {"nvme_2": 60}


def test_a_chip_that_is_given_anothers_number_is_not_read_under_its_name(sysfs):
    unplugged = chip(sysfs, 0, "disk", temp1_input=30000)
    sample = sampler(sysfs)
    (unplugged / "temp1_input").unlink()
    (sysfs / "class/hwmon/hwmon0").unlink()
    chip(sysfs, 0, "radio", temp1_input=70000)
    assert sample() == {}


@pytest.mark.parametrize("with_chips", [True, False])
def test_devices_have_the_names_that_psutil_gives(sysfs, monkeypatch, with_chips):
    for number in range(12):
        zone(sysfs, number, "acpitz", 1000 * number)
        if with_chips:
            inputs = {f"temp{n}_input": 1000 * (20 * number + n) for n in range(1, 12)}
            chip(sysfs, number, ["nvme", "acpitz"][number % 2], temp2_label="Core 0", **inputs | {"temp3_input": "?"})
    find = glob.glob
    monkeypatch.chdir(sysfs)  # psutil cannot take a path with an underscore in it
    monkeypatch.setattr(glob, "glob", lambda pattern: find(pattern.removeprefix("/sys/")))
    expected, repeats = {}, {}
    for name, sensors in psutil.sensors_temperatures().items():
        for sensor in sensors:
            title = f"{name} {sensor.label}".strip()
            repeats[title] = repeats.get(title, 0) + 1
            expected[title if repeats[title] == 1 else f"{title}_{repeats[title]}"] = sensor.current
    assert len(expected) == (120 if with_chips else 12)
    assert expected.items() <= sampler(sysfs)().items()
