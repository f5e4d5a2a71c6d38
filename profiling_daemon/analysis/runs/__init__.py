"""The statistics of a comparison that has several runs on each side.

`folders.py` finds the runs, and `judging.py` says what changed. `student.py` has its distribution.
"""
