"""The profiling service: samples backend contexts for PIPE hosts. It knows no sockets.

A *context* is the code that has counters, and a *backend* is the service's record of one context.
A *host* is whoever reads the values, and a *session* is the service's record of one host. Each
module below imports only those listed after it.

    service.py        adds and removes backends and sessions
    session.py        answers one host's commands, and sends it the directory
    backend.py        asks one context for what the hosts have selected, and passes its values on
    subscription.py   what one host has selected of one backend, and has yet to be sent
    baselines.py      since when a delta was counted
    sums.py           adding values up
    catalog.py        the directory of all counters, under global ids (ids.py)
    context.py        what a context implements, and what it may call
    timeline.py       writes a context's timeline records, with GUIDs from guids.py
    schedule.py       timers
"""
