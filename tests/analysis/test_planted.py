"""The reasoning, on captures of real programs with planted spikes. `benchmarks/planted/record.py` made them."""

import pytest

from benchmarks.planted import scoring
from benchmarks.planted.plants import CAUSES, DECOYS, Plant
from benchmarks.planted.record import RECORDED
from benchmarks.planted.scoring import Verdict
from benchmarks.planted.trial import load
from tests.reports import report_of

PLANTS = {
    "pytorch": {*CAUSES},
    "threads": {*CAUSES},
    "asyncio": {*CAUSES, Plant.BUSY_TASK},
    "armnn": {Plant.NEIGHBOURS, Plant.LIMIT, Plant.STOP},
}


@pytest.mark.parametrize("program", PLANTS)
def test_each_planted_spike_gets_its_cause_and_no_decoy_a_guess(program):
    report = report_of(RECORDED / f"{program}.capture")
    outcomes = scoring.outcomes(program, load(RECORDED / f"{program}.jsonl"), report)
    spikes = [outcome for outcome in outcomes if outcome.planting.is_spike]
    assert {spike.plant for spike in spikes} == PLANTS[program]
    for spike in spikes:
        allowed = {Verdict.RIGHT, Verdict.UNKNOWN} if spike.plant in DECOYS else {Verdict.RIGHT}
        assert spike.verdict in allowed, str(spike)
        assert sum(spike.item["causes"].values()) == spike.item["excess_ns"]
        assert spike.names_neighbour == (spike.plant is Plant.NEIGHBOURS), str(spike)
    assert (report["origin"]["host"], report["origin"]["command"]) == ("device", None)
