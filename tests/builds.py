"""The builds of Arm NN that tests run the example on: the machine's own, and those from `.ci/unpack-armnn`."""

import fcntl
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.processes import ROOT, require
from tests.timelines import LAYERS


class Build:
    """The Arm NN that is installed, used as the README says."""

    name = "installed"
    layers = LAYERS  # of the example

    def __str__(self):
        return self.name

    def compile_example(self, directory):
        """Returns the program's path. Of the workers that share the directory, only the first compiles."""
        compiler = self._compiler()
        program = directory / self.name / "classifier"
        program.parent.mkdir(exist_ok=True)
        with (directory / f"{self.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not program.exists():
                source = ROOT / "examples/armnn/classifier.cpp"
                subprocess.run([*compiler, "-std=c++17", source, "-o", program, "-larmnn", "-lpthread"], check=True)
        return program

    def command(self, program):
        return [program]

    def _compiler(self):
        require(Path("/usr/include/armnn/ArmNN.hpp").exists(), "Arm NN is not installed (libarmnn-dev)")
        require(shutil.which("g++"), "g++ is not installed")
        return ["g++"]


class UnpackedBuild(Build):
    """An Arm NN that lies in a folder, with the system libraries that it needs."""

    def __init__(self, suite, architecture, triplet):
        self.name = f"{suite}-{architecture}"
        self._unpack = f".ci/unpack-armnn {suite} {architecture}"
        self._root = ROOT / "build/armnn" / self.name
        self._libraries = self._root / "usr/lib" / triplet

    def command(self, program):
        [backends] = self._libraries.glob("armnn[0-9]*")
        return [program, "--backends-path", backends]

    def _search_paths(self):
        require(self._root.exists(), f"this build of Arm NN is not unpacked ({self._unpack})")
        return [f"-I{self._root}/usr/include", f"-L{self._libraries}"]


class NewerBuild(UnpackedBuild):
    """A later Debian's Arm NN, which runs natively on that Debian's own C library and loader."""

    layers = (*LAYERS, "conv1_weights", "fc1_weights")

    def _compiler(self):
        require(platform.machine() == "x86_64", "this build of Arm NN is for x86_64")
        require(shutil.which("g++"), "g++ is not installed")
        loader = f"-Wl,--dynamic-linker,{self._libraries}/ld-linux-x86-64.so.2"
        libraries = f"-Wl,--allow-shlib-undefined,--disable-new-dtags,-rpath,{self._libraries}"
        return ["g++", *self._search_paths(), loader, libraries]


class EmulatedBuild(UnpackedBuild):
    """Arm NN for aarch64, under qemu."""

    def command(self, program):
        return ["qemu-aarch64", "-L", self._root, *super().command(program)]

    def _compiler(self):
        require(shutil.which("qemu-aarch64"), "qemu is not installed (qemu-user)")
        require(shutil.which("aarch64-linux-gnu-g++"), "no compiler for aarch64 is installed (g++-aarch64-linux-gnu)")
        return ["aarch64-linux-gnu-g++", *self._search_paths(), f"-Wl,-rpath-link,{self._libraries}"]


INSTALLED = Build()
ARMNN_23_08 = NewerBuild("trixie", "amd64", "x86_64-linux-gnu")
AARCH64 = EmulatedBuild("bookworm", "arm64", "aarch64-linux-gnu")


def on(*builds):
    """Marks a test to run once on each build, through the fixtures `classifier` and `classifier_command`."""
    return pytest.mark.parametrize("build", builds, ids=str)


on_both_releases = on(INSTALLED, ARMNN_23_08)
