"""Adds counter values up while they wait to be sent, and encodes the result."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from protocol.codec import encode_capture
from protocol.packets import MAX_VALUE

MAX_DELTA = MAX_VALUE << 12  # the largest delta in one report; it takes 4096 captures to send


@dataclass(slots=True)
class Sum:
    """What one counter has reported over some time: its deltas' sum, or its last absolute value."""

    timestamp: int  # of the last value
    value: int


Sums = dict[int, Sum]  # by global id


def add_values(
    sums: Sums, timestamp: int, values: Mapping[int, int], deltas: Container[int]
) -> None:
    """Adds the values of the counters in `deltas` to their sums. Other values replace theirs."""
    for uid, value in values.items():
        if uid not in sums:
            sums[uid] = Sum(timestamp, value)
            continue
        total = sums[uid]
        total.timestamp = timestamp
        if uid in deltas:
            total.value += value
        else:
            total.value = value


def encode_values(timestamp: int, values: Mapping[int, int]) -> bytes:
    """Encodes values as a capture, or as several with one timestamp if a sum exceeds 32 bits."""
    if values and max(values.values()) <= MAX_VALUE:
        return encode_capture(timestamp, values.items())
    captures = []
    while values:
        parts = [(uid, min(value, MAX_VALUE)) for uid, value in values.items()]
        repeats = max(1, min(values.values()) // MAX_VALUE)
        captures.append(encode_capture(timestamp, parts) * repeats)
        sent = repeats * MAX_VALUE
        values = {uid: value - sent for uid, value in values.items() if value > sent}
    return b"".join(captures)
