"""Real programs with planted spikes, and the score of what `report` says about them.

`plants` lists what can be planted, `trial` runs one program under `profiling-daemon run` and notes which inference got
which plant, and `scoring` holds those notes against the report. `programs/` has the programs.
"""
