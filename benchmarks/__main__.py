"""`python -m benchmarks [GROUP]...` prints a table, and exits 1 if a target is missed."""

import sys

from benchmarks import (
    causes,
    contention,
    evidence,
    growth,
    matching,
    onnx_runtime,
    pauses,
    profiles,
    pytorch,
    reading,
    relay,
    sampling,
    spans,
    startup,
)
from benchmarks.gate.trials import gate
from benchmarks.harness import Bench

GROUPS = {
    "steady": relay.steady,
    "tight": relay.tight,
    "replay": relay.replay,
    "pauses": pauses.pauses,
    "report": reading.report,
    "profile": profiles.onnxruntime,
    "matching": matching.matching,
    "growth": growth.growth,
    "spans": spans.spans,
    "busy": spans.busy,
    "evidence": evidence.evidence,
    "causes": causes.causes,
    "gate": gate,
    "startup": startup.startup,
    "crowd": sampling.crowd,
    "directory": sampling.declaring,
    "period": sampling.period,
    "idle": sampling.idle,
    "contention": contention.contention,
    "slowdown": relay.slowdown,
    "module": pytorch.module_call,
    "distilgpt2": pytorch.distilgpt2,
    "onnxruntime": onnx_runtime.onnxruntime,
}


def main(names):
    if not GROUPS.keys() >= set(names):
        sys.exit(f"the groups are: {' '.join(GROUPS)}")
    print("| Work | Ours | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    missed = False
    with Bench() as bench:
        for name in names or GROUPS:
            for row in GROUPS[name](bench):
                print(row, flush=True)
                missed |= not row.met
    return missed


sys.exit(main(sys.argv[1:]))
