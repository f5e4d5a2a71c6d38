"""Throttled time, on mock trees of cgroups. `tests/daemon/test_contention.py` has a real limit."""

import shutil

import pytest

from profiling_daemon.backends import cgroups
from profiling_daemon.backends.cgroups import Throttling

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw,nsdelegate"


class Tree:
    """The process 7, and one hierarchy whose mount point has a space in it."""

    def __init__(self, home, membership, filesystem=V2, root="/"):
        self.folder = home / "cgroup fs"
        self._proc = home / "proc"
        self._is_v1 = filesystem == V1
        for name in ("self", "7"):
            (self._proc / name).mkdir(parents=True)
        mounts = [
            f"30 1 0:1 / {home}/cpuset rw - cgroup cgroup rw,cpuset",
            rf"31 1 0:2 {root} {home}/cgroup\040fs ro shared:9 - {filesystem}",
        ]
        (self._proc / "self/mountinfo").write_text("\n".join(mounts) + "\n")
        self.move(membership)

    def move(self, membership):
        (self._proc / "7/cgroup").write_text(membership + "\n")

    def set(self, path, us, file="cpu.stat"):
        """With None, the cgroup has no CPU controller."""
        line = f"throttled_time {us}000" if self._is_v1 else f"throttled_usec {us}"
        (self.folder / path).mkdir(parents=True, exist_ok=True)
        (self.folder / path / file).write_text("usage_usec 9\n" + ("" if us is None else f"nr_throttled 1\n{line}\n"))

    def open(self):
        self.throttling = Throttling(7, str(self._proc))
        assert self.growth_us() == 0

    def growth_us(self):
        before = self.throttling.total_ns
        assert self.throttling.read()
        return (self.throttling.total_ns - before) / 1000


@pytest.fixture(autouse=True)
def notices_moves_at_once(monkeypatch):
    monkeypatch.setattr(cgroups, "_LOCATE_NS", 0)


@pytest.mark.parametrize(
    ("membership", "filesystem", "root"),
    [
        ("0::/pod/a:b", V2, "/"),
        ("0::/outside/pod/a:b", V2, "/outside"),
        ("3:cpuset:/other\n2:cpu,cpuacct:/pod/a:b\n0::/other", V1, "/"),
    ],
    ids=["v2", "a mounted subtree", "v1 beside v2"],
)
def test_a_limit_at_any_level_counts_and_two_at_once_count_once(home, membership, filesystem, root):
    tree = Tree(home, membership, filesystem, root)
    tree.set("pod", 5000)
    tree.set("pod/a:b", 70)
    tree.open()
    tree.set("pod/a:b", 100)
    assert tree.growth_us() == 30
    tree.set("pod", 5400)
    assert tree.growth_us() == 400
    tree.set("pod", 5450)
    tree.set("pod/a:b", 180)
    assert tree.growth_us() == 80


def test_the_kernels_own_sum_is_preferred_and_covers_limits_that_we_cannot_see(home):
    tree = Tree(home, "0::/app")
    tree.set("app", None)
    tree.set("app", None, "cpu.stat.local")
    tree.set(".", 0)
    tree.set(".", 10, "cpu.stat.local")
    tree.open()
    tree.set(".", 20)
    tree.set(".", 310, "cpu.stat.local")
    assert tree.growth_us() == 300


def test_a_move_or_a_first_limit_brings_no_history(home):
    tree = Tree(home, "0::/old")
    tree.set("old", None)
    tree.open()
    tree.set("old", 900)
    assert tree.growth_us() == 0
    tree.set("old", 905)
    assert tree.growth_us() == 5

    tree.set("new", 10**9)
    tree.move("0::/new")
    shutil.rmtree(tree.folder / "old")
    assert tree.growth_us() == 0
    tree.set("new", 10**9 + 8)
    assert tree.growth_us() == 8

    tree.move("0::/../hidden")
    assert not tree.throttling.read()


@pytest.mark.parametrize(
    "membership",
    ["0::/../app", "2:cpu:/app\n0::/app", "0::/unmounted", "3:memory:/app", ""],
    ids=["another namespace", "v1 is not mounted", "no folder", "no CPU hierarchy", "no cgroups"],
)
def test_a_hidden_cgroup_is_not_taken_for_one_without_a_limit(home, membership):
    tree = Tree(home, membership)
    tree.set("app", 0)
    tree.set("../app", 0)
    with pytest.raises(FileNotFoundError):
        tree.open()
