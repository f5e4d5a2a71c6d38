"""Packets that have gained fields, in the bytes that the first release sends."""

import pytest

import protocol as p
from protocol import extension as x

RELEASED = [
    (x.Scope(4242, descendants=True), "00000180050000009210000001"),
    (
        x.RuntimeInfo(7, 4242, "cam_4242", "cam", "v1", timeline=True, categories=("a",)),
        "000041803b0000000700000000000000921000000900000063616d5f343234320000000004000000"
        "63616d000300000076310000000100010000000200000061000000",
    ),
]


@pytest.mark.parametrize(("packet", "released"), RELEASED)
def test_released_bytes_still_decode(packet, released):
    data = bytes.fromhex(released)
    assert p.decode(int.from_bytes(data[:4], "little"), data[8:]) == packet


@pytest.mark.parametrize(("packet", "released"), RELEASED)
def test_new_fields_come_after_those_that_released_readers_know(packet, released):
    old, new = bytes.fromhex(released), p.encode(packet)
    assert new[:4] == old[:4]
    assert new[8:].startswith(old[8:])
