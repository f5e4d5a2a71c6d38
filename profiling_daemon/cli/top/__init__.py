"""`top`: every runtime and the machine, live.

    app.py          the screen and its keys. It feeds `analysis.recent`, and a timer draws that
    layout.py       how many rows each part of the screen gets
    timelines.py    the timelines that the user turns on
    widgets.py      a table that keeps its cursor, and texts that know their height

`runtimes.py`, `layers.py`, `slow.py` and `trends.py` each draw one part of the screen.
"""
