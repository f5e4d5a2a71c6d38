"""Comparisons of captures whose every duration the test chose."""

from profiling_daemon.analysis.comparison import Criteria, compare, read_run
from tests.synthetic import write_inferences

MS = 10**6


def run_of(home, layers, inferences=20, **names):
    """`layers` gives each layer's milliseconds."""
    durations = [(name, round(milliseconds * MS)) for name, milliseconds in layers.items()]
    return read_run(write_inferences(home / "run", [durations] * inferences, **names), None)


def comparison(old_runs, new_runs, **options):
    return compare(old_runs, new_runs, Criteria(0.1), paired=True, **options)
