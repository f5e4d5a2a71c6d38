"""Reads a Perfetto trace without its engine, which takes seconds to start."""

from collections import Counter, defaultdict

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent


def slices(trace):
    """(name, start, end, arguments, depth, track), checking that those of one track nest."""
    tracks, stacks, clocks, found = {}, defaultdict(list), defaultdict(int), []
    for packet in Trace.FromString(trace).packet:
        described, event = packet.track_descriptor, packet.track_event
        if packet.HasField("track_descriptor"):
            tracks[described.uuid] = tracks.get(described.parent_uuid, ()), described.name, described.thread.tid
        elif event.type == TrackEvent.TYPE_INSTANT:
            found.append((event.name, packet.timestamp, packet.timestamp, (), 0, tracks[event.track_uuid]))
        elif event.type != TrackEvent.TYPE_COUNTER:
            assert packet.timestamp >= clocks[event.track_uuid]
            clocks[event.track_uuid] = packet.timestamp
            stack = stacks[event.track_uuid]
            if event.type == TrackEvent.TYPE_SLICE_BEGIN:
                arguments = sorted((a.name, a.string_value or a.int_value) for a in event.debug_annotations)
                stack.append((event.name, packet.timestamp, tuple(arguments)))
            else:
                name, start, arguments = stack.pop()
                found.append((name, start, packet.timestamp, arguments, len(stack), tracks[event.track_uuid]))
    assert not any(stacks.values())
    return Counter(found)
