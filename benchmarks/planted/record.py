"""Records the captures in `tests/planted/` again: `python -m benchmarks.planted.record`, as root on a quiet machine.

It runs under a host name and among processes of its own, so that the captures tell nothing of the machine's.
"""

import os
import socket
import sys

from benchmarks.harness import Bench
from benchmarks.planted.clients import programs
from benchmarks.planted.trial import save, trial
from tests.processes import ROOT

RECORDED = ROOT / "tests/planted"
ROUNDS = 3
_APART = ["unshare", "--uts", "--pid", "--fork", "--mount-proc"]


def record():
    socket.sethostname("device")
    with Bench() as bench:
        for key, program in programs(bench.classifier).items():
            capture = RECORDED / f"{key}.capture"
            save(trial(bench, program, capture, ROUNDS, seed=0), capture.with_suffix(".jsonl"))


if __name__ == "__main__":
    if os.getpid() == 1:
        record()
    else:
        os.execvp(_APART[0], [*_APART, sys.executable, "-m", __spec__.name])
