import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import protocol as p
from profiling_daemon.analysis.pipe.columns import Records, unsigned
from protocol.codec import with_header
from protocol.fields import parse
from protocol.timeline import records_schema
from tests.protocol import strategies


def decoded(records):
    found = {at: p.Label(unsigned(records.long(at + 1)), records.text(at)) for at in records.labels}
    found |= {at: p.Entity(unsigned(records.long(at + 1))) for at in records.entities}
    found |= {at: p.EventClass(*map(unsigned, records.long(at + np.array([1, 3])))) for at in records.event_classes}
    for link, c in records.links.items():
        for at, *fields in zip(c.at, c.guid, c.head, c.tail, c.attribute, strict=True):
            found[at] = p.Relationship(link, *map(unsigned, fields))
    events = records.events
    for at, *fields in zip(events.at, events.timestamp, events.thread, events.guid, strict=True):
        found[at] = p.Event(*map(unsigned, fields))
    return [found[at] for at in sorted(found)]


@given(st.data(), strategies.orders, st.sampled_from([4, 8]))
def test_columns_equal_the_schema(data, order, size):
    whole = st.lists(strategies.records, max_size=6).map(
        lambda rs: b"".join(p.encode_record(r, order, size) for r in rs)
    )
    bodies = data.draw(st.lists(whole | strategies.damaged(whole), min_size=1, max_size=5))
    bodies = [body[: len(body) // 4 * 4] for body in bodies]
    expected, malformed = [], 0
    for body in bodies:
        try:
            expected += parse(records_schema(order, size), body)
        except p.PeerError:
            malformed += 1
    packets = [with_header(0x0401_0000, body) for body in bodies]
    records = Records(b"".join(packets), np.array(list(itertools.accumulate(map(len, packets)))), order, size)
    assert (decoded(records), len(records.malformed)) == (expected, malformed)
