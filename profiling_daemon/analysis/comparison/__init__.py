"""What changed between two sides, each of one run or of several.

    capture ─ digest.py ─ Run ─┐
    capture ─ digest.py ─ Run ─┴─ sides.py ─ rows.py ─┬─ one_run.py ───┬─ document.py
                                  └ pairing.py        └─ many_runs.py ─┘

No id stays the same from one run to the next, so networks and layers are paired by their names.
Each pair is a row, and each statistic of a row is a question for one of the two judges.
"""

from profiling_daemon.analysis.comparison.digest import Run, read_run
from profiling_daemon.analysis.comparison.document import compare
from profiling_daemon.analysis.comparison.questions import Criteria

__all__ = ["Criteria", "Run", "compare", "read_run"]
