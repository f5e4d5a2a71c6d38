"""Adds up how long CPU limits have stopped a process's cgroup, under cgroups v1 and v2.

The limit may be on any cgroup above the process's own. From Linux 6.6 on, a cgroup's
`cpu.stat.local` counts the stops by all of those. Before that, each `cpu.stat` counts only the
stops by its own limit. Two limits can stop a process at once, so the one that grew most is taken.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple

from profiling_daemon.backends.readings import read_proc, reread_proc

_THROTTLED = re.compile(rb"^throttled_(time|usec) (\d+)$", re.MULTILINE)
_UNIT_NS = {b"time": 1, b"usec": 1000}  # v1 and v2
_ESCAPE = re.compile(r"\\([0-7]{3})")  # of a space, for one, in a mount's path
_MAX_LEVELS = 16  # a user may nest cgroups at will
_LOCATE_NS = 250_000_000  # how soon we notice that a process has moved to another cgroup


class _Membership(NamedTuple):
    """The cgroup whose CPU limits apply to a process."""

    path: PurePosixPath
    is_v1: bool


class Throttling:
    """`total_ns` counts from the first `read`. Raises `OSError` if the cgroup is hidden from us."""

    def __init__(self, proc_id: int, proc: str = "/proc") -> None:
        self.total_ns = 0
        self._cgroup_file = f"{proc}/{proc_id}/cgroup"
        self._mounts_file = f"{proc}/self/mountinfo"
        self._membership = _read_membership(self._cgroup_file)
        self._folders = _find_folders(self._membership, self._mounts_file)
        self._located_at = -_LOCATE_NS
        self._readings: dict[str, int] = {}  # the last, by file
        if not self._folders:
            raise FileNotFoundError("its cgroup is not mounted here")
        read_proc(f"{self._folders[0]}/cpu.stat")

    def read(self) -> bool:
        """Brings `total_ns` up to date, and says whether the cgroup can still be seen."""
        growth_ns = 0
        for file, before_ns in self._readings.items():
            reading_ns = _read_throttled_ns(file, reread_proc)
            if reading_ns is not None:
                growth_ns = max(growth_ns, reading_ns - before_ns)
                self._readings[file] = reading_ns
        self.total_ns += growth_ns
        now = time.monotonic_ns()
        if now - self._located_at >= _LOCATE_NS:
            self._located_at = now
            with contextlib.suppress(OSError):  # the process has gone
                self._locate()
        return bool(self._folders)

    def _locate(self) -> None:
        """Chooses the files to read. The process may have moved, or been given its first limit."""
        membership = _read_membership(self._cgroup_file)
        if membership != self._membership:
            self._folders = _find_folders(membership, self._mounts_file)
            self._membership = membership
        readings = _read_each(self._folders, "cpu.stat.local")[:1]
        readings = readings or _read_each(self._folders, "cpu.stat")
        self._readings = {file: self._readings.get(file, first) for file, first in readings}


def _read_each(folders: list[PurePosixPath], name: str) -> list[tuple[str, int]]:
    """Returns the files of that name that have a throttled time, each with that time."""
    files = [f"{folder}/{name}" for folder in folders]
    readings = [(file, _read_throttled_ns(file, read_proc)) for file in files]
    return [(file, reading) for file, reading in readings if reading is not None]


def _read_throttled_ns(file: str, read: Callable[[str], bytes]) -> int | None:
    """Returns None if the file has gone, or if its cgroup has no CPU controller."""
    try:
        found = _THROTTLED.search(read(file))
    except OSError:
        return None
    return int(found[2]) * _UNIT_NS[found[1]] if found else None


def _read_membership(cgroup_file: str) -> _Membership:
    # Lines are like "4:cpu,cpuacct:/a/b" for v1, and "0::/a/b" for v2. A machine may have both.
    paths = {}
    for line in os.fsdecode(read_proc(cgroup_file)).split("\n"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if path:
            paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    if "cpu" in paths:
        return _Membership(paths["cpu"], is_v1=True)
    if "" in paths:
        return _Membership(paths[""], is_v1=False)
    raise FileNotFoundError("it is in no cgroup that can limit CPU time")


def _find_folders(membership: _Membership, mounts_file: str) -> list[PurePosixPath]:
    """Returns the cgroup's folder, and then its ancestors' as far as they are mounted here."""
    if ".." in membership.path.parts:  # it is outside our cgroup namespace
        return []
    folders: list[PurePosixPath] = []
    for line in os.fsdecode(read_proc(mounts_file)).split("\n"):
        # Like "37 36 0:33 /ROOT /MOUNT/POINT rw - cgroup cgroup rw,cpu,cpuacct".
        mount, _, filesystem = line.partition(" - ")
        if membership.is_v1:
            options = filesystem.rpartition(" ")[2].split(",")
            fits = filesystem.startswith("cgroup ") and "cpu" in options
        else:
            fits = filesystem.startswith("cgroup2 ")
        if not fits:
            continue
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        if membership.path.is_relative_to(root):
            inside = membership.path.relative_to(root)
            found = [mount_point / level for level in (inside, *inside.parents)]
            if len(found) >= len(folders):  # a later mount may cover an earlier one
                folders = found
    return folders[:_MAX_LEVELS]


def _unescape(path: str) -> PurePosixPath:
    return PurePosixPath(_ESCAPE.sub(lambda found: chr(int(found[1], 8)), path))
