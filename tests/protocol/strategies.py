"""Hypothesis strategies for every packet and record."""

from hypothesis import strategies as st

import protocol as p
from protocol import extension as x

u16, u32, u64 = (st.integers(0, 2**bits - 1) for bits in (16, 32, 64))
text = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
orders = st.sampled_from("<>")


def tuples(items, size=5):
    return st.lists(items, max_size=size).map(tuple)


@st.composite
def directories(draw):
    devices = tuple(p.Device(uid + 1, draw(text), draw(u16)) for uid in range(draw(st.integers(0, 2))))
    sets = tuple(p.CounterSet(uid + 1, draw(text), draw(u16)) for uid in range(draw(st.integers(0, 2))))
    categories, uid = [], draw(st.integers(0, 60000))
    for name in draw(st.lists(text, max_size=3, unique=True)):
        counters = []
        for counter in draw(st.lists(text, max_size=3, unique=True)):
            last = uid + draw(st.integers(0, 3))
            kinds = draw(st.sampled_from(p.CounterClass)), draw(st.sampled_from(p.Interpolation))
            multiplier = draw(st.floats(allow_nan=False, allow_infinity=False))
            owners = draw(st.integers(0, len(devices))), draw(st.integers(0, len(sets)))
            counters.append(
                p.CounterRecord(uid, last, counter, draw(text), *kinds, multiplier, draw(st.none() | text), *owners)
            )
            uid = last + 1
        categories.append(p.Category(name, tuple(counters)))
    return p.CounterDirectory(devices, sets, tuple(categories))


values = tuples(st.tuples(u16, u32))
captures = st.builds(p.PeriodicCapture, u64, values)
standard_packets = st.one_of(
    st.builds(p.Metadata, u32, text, text, text, text, u32, u32, tuples(st.tuples(u32, u32))),
    st.sampled_from([p.Acknowledgement(), p.DirectoryRequest(), p.ActivateTimeline(), p.DeactivateTimeline()]),
    directories(),
    st.builds(p.PeriodicSelection, u32, tuples(u16)),
    st.builds(p.JobSelection, u64, tuples(u16)),
    captures,
    st.builds(p.PreJobCapture, u64, u64, values),
    st.builds(p.PostJobCapture, u64, u64, values),
    st.builds(
        p.TimelineDirectory,
        st.sampled_from([4, 8]),
        tuples(st.builds(p.MessageDeclaration, u32, text, text, text, text)),
    ),
    st.builds(p.TimelineMessages, st.binary(max_size=40)),
)
flag = st.booleans()
extension_packets = st.one_of(
    st.sampled_from([x.Hello(), x.FollowTimelines(), x.StatusRequest(), x.SyncRequest(), x.OwnTimeline()]),
    st.builds(x.Scope, u32, flag, text),
    st.builds(x.FollowCounters, u32, tuples(text)),
    st.builds(x.ReplayRequest, u64),
    st.builds(x.Clock, u64, u64, u64),
    st.builds(x.RuntimeInfo, u64, u32, text, text, text, flag, flag, flag, tuples(text), u64, flag, u64),
    st.builds(x.RuntimeLeft, u64),
    st.builds(x.Source, u64, st.integers(-(2**63), 2**63 - 1), flag),
    st.builds(x.Gap, u64, text, u64, u64),
    st.builds(x.Refusal, text, text),
    st.builds(x.Status, st.dictionaries(text, u32, max_size=3)),
    st.builds(x.ReplayEnd, u64, u64),
    st.builds(x.Goodbye, text),
    st.builds(x.Flushed, flag),
    st.builds(x.Machine, text, text, u32, text),
    st.builds(x.CommandLine, text),
    st.builds(x.Shortage, u64, u64, u64, tuples(st.builds(x.Neighbour, text, u32, u64))),
    st.builds(x.AllNotes, tuples(st.builds(x.RuntimeNote, text, text))),
    st.builds(x.CountedSince, u64, tuples(u16)),
)
records = st.one_of(
    st.builds(p.Label, u64, text),
    st.builds(p.Entity, u64),
    st.builds(p.EventClass, u64, u64),
    st.builds(p.Relationship, st.sampled_from(p.Link), u64, u64, u64, u64),
    st.builds(p.Event, u64, u32, u64),
)


@st.composite
def damaged(draw, source):
    """Valid bytes with a few of them overwritten, and perhaps cut short."""
    data = bytearray(draw(source))
    for _ in range(draw(st.integers(0, 3)) if data else 0):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.sampled_from([0, 1, 2, 4, 5, 8, 24, 127, 255]))
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])
