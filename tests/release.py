"""The first release itself, taken from the repository's history."""

import os
import subprocess
import sys

import pytest

from tests.processes import ROOT

COMMIT = "d235790"


class Release:
    def __init__(self, folder):
        archive = subprocess.run(
            ["git", "-C", ROOT, "archive", COMMIT, "profiling_daemon", "protocol"], capture_output=True
        )
        if archive.returncode:
            pytest.skip(f"this copy lacks the history with the release, {COMMIT}")
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        self.folder = folder
        self.keeper = folder / "profiling_daemon/daemon/keeper.py"

    def python(self, *args):
        """The words that start a Python whose `profiling_daemon` is the release's."""
        return ["env", f"PYTHONPATH={self.folder}", sys.executable, *map(os.fspath, args)]

    def cli(self, *args):
        return self.python("-m", "profiling_daemon", *args)

    def output(self, *args):
        return subprocess.check_output(self.python(*args), text=True)
