"""Python environments other than the one that runs the tests."""

import importlib.util
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.waiting import TIMEOUT


class Environment:
    """A new virtual environment, with nothing in it."""

    def __init__(self, folder, base=sys.executable):
        subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True)
        self.folder = folder
        self.python = folder / "bin/python"
        [self.site] = folder.glob("lib/python*/site-packages")

    def link(self, *packages):
        """Gives it these installed packages, and none that lie beside them."""
        for package in packages:
            folder = Path(importlib.util.find_spec(package).origin).parent
            for path in (folder, *folder.parent.glob(f"{package}.libs")):
                (self.site / path.name).symlink_to(path)

    def run(self, source, *options, env=None):
        """Runs a script from the current directory, which must succeed."""
        Path("app.py").write_text(textwrap.dedent(source))
        command = [self.python, *options, "app.py"]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
        assert result.returncode == 0, result.stderr
        return result
