"""`compare`: runs two commands in turns, until it is clear what changed.

`turns.py` takes the turns and decides when to stop. For each run, `recording.py` has `shell.py`
start the command, and writes a capture where `folder.py` says. The judging is `diff`'s.
"""
