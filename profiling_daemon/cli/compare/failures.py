"""Ends a comparison at a run that failed or had no inference, and shows the run's output."""

import signal
from pathlib import Path
from typing import NoReturn

from profiling_daemon.analysis.comparison import Run
from profiling_daemon.analysis.report import document, summarize
from profiling_daemon.cli.blame import blame_timeline
from profiling_daemon.cli.compare.recording import Outcome
from profiling_daemon.cli.run import say_what_was_looked_for
from profiling_daemon.cli.text import say
from profiling_daemon.errors import ProfilingError


def fail_for_status(who: str, outcome: Outcome, capture: Path) -> NoReturn:
    _show_output(who, outcome)
    if outcome.returncode < 0:
        status = 128 - outcome.returncode
        what = f"was ended by a signal: {signal.strsignal(-outcome.returncode)}"
    else:
        status = outcome.returncode
        what = f"failed with exit status {status}"
    report = document(summarize(capture, explain=False))
    for line in blame_timeline(status, outcome.runtimes, report, "compare"):
        say(line)
    raise ProfilingError(f"{who} {what}")


def fail_for_no_inference(who: str, outcome: Outcome, run: Run, adapters: bool) -> NoReturn:
    _show_output(who, outcome)
    for loss in run.losses:
        say(f"warning: {loss}")
    if not outcome.runtimes:
        say_what_was_looked_for("compare", adapters)
        raise ProfilingError(f"{who} has no inferences to compare")
    raise ProfilingError(f"{who} has no inferences to compare. {run.why_empty}")


def _show_output(who: str, outcome: Outcome) -> None:
    if outcome.output:
        say(f"{who} printed:")
    for line in outcome.output:
        say(f"  | {line}")
