"""How often `report` gives a planted spike its true cause."""

import sys
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.planted import scoring
from benchmarks.planted.clients import programs
from benchmarks.planted.plants import DECOYS, Plant
from benchmarks.planted.scoring import Verdict
from benchmarks.planted.trial import save, trial
from tests.processes import ROOT, cli_json

# A report lists at most 100 inferences of a network, so each program runs more than once.
RUNS = 2
ROUNDS = 5
KEPT = ROOT / "build/causes"  # the captures and what was planted in them, for a look at what went wrong


def causes(bench):
    KEPT.mkdir(parents=True, exist_ok=True)
    scored = []
    for key, program in programs(bench.classifier).items():
        for seed in range(RUNS):
            capture = Path(KEPT, f"{key}-{seed}.capture")
            plantings = trial(bench, program, capture, ROUNDS, seed)
            save(plantings, capture.with_suffix(".jsonl"))
            scored += scoring.outcomes(program.name, plantings, cli_json("report", capture))
    # On stderr, since stdout is one table of all groups.
    failures = [str(outcome) for outcome in scored if outcome.verdict is not Verdict.RIGHT]
    print("", scoring.table(scored), "", *failures, "", sep="\n", file=sys.stderr)
    yield from rows(scored)


def rows(scored):
    planted = [outcome for outcome in scored if outcome.plant not in DECOYS]
    counts = scoring.tally(planted)
    spikes = counts.total()
    right = counts[Verdict.RIGHT]
    wrong = counts[Verdict.WRONG]

    def share(count):
        return f"{count} ({count / spikes:.1%})"

    yield Row("Plants that made a spike", f"{spikes} of {len(planted)}", target="≥ 200", met=spikes >= 200)
    yield Row("Spikes with the right cause", share(right), target="≥ 95%", met=right >= 0.95 * spikes)
    yield Row("Spikes that are `unknown` or not listed", share(spikes - right - wrong))
    yield Row("Spikes with a wrong cause", share(wrong), target="≤ 1%", met=wrong <= 0.01 * spikes)

    decoys = scoring.tally(outcome for outcome in scored if outcome.plant in DECOYS)
    guesses = decoys[Verdict.WRONG]
    yield Row("Decoys with a wrong cause", f"{guesses} of {decoys.total()}", target="none", met=not guesses)

    crowded = [outcome for outcome in planted if outcome.plant is Plant.NEIGHBOURS and outcome.planting.is_spike]
    named = sum(outcome.names_neighbour for outcome in crowded)
    yield Row("Spikes from busy neighbours that name one", f"{named} of {len(crowded)}")
