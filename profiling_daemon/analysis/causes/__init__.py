"""Finds the inferences that stand out, and says why each was slow. docs/slow.md has the method.

    findings ─┬─ inferences.py, layer_times.py ─ usual.py ──┐
              └─ surroundings.py (sampled counters) ────────┴─ explain.py ─ SlowInference
                                                               └ reasoning.py divides the excess

`whole.py` drives that for a capture, and `live.py` for a stream.
"""
