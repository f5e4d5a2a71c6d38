import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import protocol as p
from profiling_daemon.analysis.pipe.records import Records
from profiling_daemon.analysis.pipe.tables import unsigned
from protocol.codec import with_header
from protocol.fields import parse
from protocol.timeline import records_schema
from tests.protocol import strategies


def decoded(records):
    labels, entities, classes = records.labels, records.entities, records.event_classes
    texts = zip(labels.at, labels.guid, records.texts(labels), strict=True)
    found = {at: p.Label(unsigned(guid), text) for at, guid, text in texts}
    found |= {at: p.Entity(unsigned(guid)) for at, guid in zip(entities.at, entities.guid, strict=True)}
    for at, *fields in zip(classes.at, classes.guid, classes.name, strict=True):
        found[at] = p.EventClass(*map(unsigned, fields))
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
    assert (decoded(records), len(records.malformed_packets)) == (expected, malformed)
