"""Runs shell scripts where they may mount what they like."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.processes import CLI, ROOT, require
from tests.waiting import TIMEOUT


def isolated(script, *arguments):
    """The script has an empty /run and /tmp, and no network or processes but its own. `cli` is our command."""
    unshare = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    require(subprocess.run([*unshare, "true"]).returncode == 0, "cannot make a mount namespace")
    lines = ["set -e", "mount -t tmpfs none /run", "mkdir -m 1777 /run/tmp"]
    for needed in (Path.cwd(), ROOT, Path(sys.prefix), Path(sys.base_prefix)):
        if needed.is_relative_to("/tmp"):
            place = shlex.quote(str(needed))
            lines += [f"mkdir -p /run{place}", f"mount --rbind {place} /run{place}"]
    lines += ["mount --rbind /run/tmp /tmp", f"cd {shlex.quote(os.getcwd())}"]
    lines += [f'cli() {{ {shlex.join(CLI)} "$@"; }}', script]
    command = [*unshare, "sh", "-c", "\n".join(lines), "sh", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=4 * TIMEOUT)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == 0, result.stderr
    return result
