"""Whatever one user's runtimes ask for, another user's are still profiled."""

import os

import pytest

import protocol as p
from profiling_daemon import ProfilingError
from profiling_daemon.daemon.runtimes.shares import Supply
from protocol import extension as x
from protocol.timeline import STATIC, pack_records
from tests.peers import directory
from tests.processes import cli_json, require
from tests.timelines import Loop, Player

GREEDY, MODEST = 60_001, 60_002


@pytest.fixture
def fake_as(fake, home):
    """Connects a runtime as another user."""
    require(os.geteuid() == 0, "only root can be other users")
    home.chmod(0o755)

    def connect(uid):
        os.seteuid(uid)
        try:
            runtime = fake(process=None)
        finally:
            os.seteuid(0)
        runtime.send(p.Metadata(1, "fake"))
        runtime.expect(p.Acknowledgement)
        return runtime

    return connect


def test_each_user_gets_a_part_of_what_the_others_leave():
    supply = Supply("ids", 1000, 50)
    supply.claim(1, "a", 500)
    supply.claim(2, "b", 250)
    assert supply.share_of(3) == 125
    supply.claim(1, "a", 499)  # it is past its share by now, and may keep what it has
    with pytest.raises(ProfilingError, match="share of ids, which is 375 now"):
        supply.claim(1, "c", 1)
    for uid, holder in [(1, "a"), (2, "b"), (1, "c")]:
        supply.release(uid, holder)
    assert supply.share_of(3) == 500


def test_one_user_cannot_take_all_counter_ids(daemon, fake_as, raw):
    wide = p.CounterDirectory(categories=(p.Category("cores", (p.CounterRecord(0, 999, "Cycles"),)),))
    greedy = [fake_as(GREEDY) for _ in range(70)]
    for runtime in greedy:
        runtime.send(wide)
    held = daemon.runtimes(38, state="held")
    assert all("share of counter ids" in runtime["reason"] for runtime in held)
    fake_as(MODEST).send(wide)
    daemon.runtimes(1, uid=MODEST, state="profiled", counters=1000)
    assert not any(runtime.closed for runtime in greedy)

    for runtime in greedy:
        runtime.sock.close()
    daemon.runtimes(1)
    fake_as(GREEDY).send(wide)
    daemon.runtimes(2, state="profiled", counters=1000)


@pytest.mark.parametrize(
    ("declared", "what"),
    [
        (p.CounterDirectory(devices=tuple(p.Device(uid, "d") for uid in range(1, 401))), "device ids"),
        (p.CounterDirectory(counter_sets=tuple(p.CounterSet(uid, "s") for uid in range(1, 401))), "counter set ids"),
        (directory("a", description="x" * 200_000), "bytes of directory"),
    ],
    ids=["devices", "sets", "bytes"],
)
def test_the_rest_of_the_directory_is_shared_too(serve, fake_as, raw, declared, what):
    daemon = serve(config="[limits]\nuser_share = 1")
    for uid in (GREEDY, GREEDY, MODEST):
        fake_as(uid).send(declared)
    daemon.runtimes(1, state="held")
    raw().sync()
    [held] = daemon.runtimes(1, state="held")
    assert held["uid"] == GREEDY
    assert f"share of {what}" in held["reason"]


def test_one_user_cannot_take_all_memory_for_names(serve, fake_as, raw):
    daemon = serve(config="[limits]\nruntime_memory = '4MiB'")
    loop = Loop()
    labels = (p.encode_record(p.Label(STATIC + number, f"{number:01000}")) for number in range(300))
    names = b"".join(pack_records(labels))  # about 0.7 MB in the daemon
    client = raw()
    greedy = [fake_as(GREEDY) for _ in range(8)]
    for runtime in greedy:
        runtime.send(loop.directory, loop.structure, names)
        client.sync()
        # Names cost more once they are decoded, which is put off until a client needs them.
        raw(x.FollowTimelines()).sync()
    held = [runtime for runtime in cli_json("status")["runtimes"] if runtime["state"] == "held"]
    assert 4 <= len(held) < 8
    assert all("share of bytes of limits.runtime_memory" in runtime["reason"] for runtime in held)

    player = Player(fake_as(MODEST))
    player.infer(10)
    daemon.runtimes(1, uid=MODEST, state="profiled", timeline_bytes=player.sent)

    for runtime in greedy:
        runtime.sock.close()
    daemon.runtimes(1)
    player = Player(fake_as(GREEDY))
    daemon.runtimes(1, uid=GREEDY, state="profiled", timeline_bytes=player.sent)


def test_long_metadata_cannot_swell_the_status(daemon, fake):
    runtime = fake(process="p" * 10_000)
    assert len(daemon.runtimes(1)[0]["process"]) == 256
    runtime.send(p.Metadata(1, "p" * 500_000))
    assert "its metadata has" in daemon.runtimes(1, state="held")[0]["reason"]
