"""`load`: a capture's report and table, for a script or a notebook.

The library may be installed without NumPy, so whatever needs it is imported on first use.
"""

import json
import operator
import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import parse_offset

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from profiling_daemon.analysis.model import Selection

Offset = str | float | timedelta  # such as "500ms", or seconds


class Capture:
    """A file that `load` has read. `report` is what `profiling-daemon report --json` prints."""

    def __init__(self, path: Path, selection: "Selection", report: dict[str, Any]) -> None:
        self.path = path
        self.report = report
        self._selection = selection

    def __repr__(self) -> str:
        return f"<Capture {self.path}>"

    def table(self) -> "dict[str, NDArray[Any]]":
        """Reads the file again, into the columns that `profiling-daemon export` writes.

        An empty cell is None among texts, NaN among floats, and masked among whole numbers.
        """
        from profiling_daemon.analysis.report import slow_inferences
        from profiling_daemon.analysis.selection import read_selected
        from profiling_daemon.exports.table import as_arrays

        slow = slow_inferences(read_selected(self.path, self._selection))
        return as_arrays(read_selected(self.path, self._selection), slow)


def load(
    path: str | os.PathLike[str],
    *,
    skip: int = 0,
    from_: Offset | None = None,
    to: Offset | None = None,
    group_by: str | None = None,
) -> Capture:
    """Reads any file that `profiling-daemon report` does. The keywords are that command's options.

    Raises `CaptureError` if the file cannot be read, and `ValueError` for a keyword's wrong value.
    """
    try:
        from profiling_daemon.analysis.model import Selection
        from profiling_daemon.analysis.report import document, summarize
    except ModuleNotFoundError as error:
        raise ProfilingError(
            f"`load` needs {error.name}: install profiling-daemon here with its dependencies"
        ) from error

    from_ns = 0 if from_ is None else _nanoseconds(from_)
    to_ns = None if to is None else _nanoseconds(to)
    selection = Selection(operator.index(skip), from_ns, to_ns)
    file = Path(path).expanduser().absolute()  # `table` may be called from another directory
    summary = summarize(file, group_by=group_by, selection=selection)
    # By way of JSON, so that it holds only plain types.
    return Capture(file, selection, json.loads(json.dumps(document(summary))))


def _nanoseconds(offset: Offset) -> int:
    if isinstance(offset, str):
        return parse_offset(offset)
    seconds = offset.total_seconds() if isinstance(offset, timedelta) else offset
    return round(seconds * 1e9)
