"""The journal by itself: what one daemon writes, the next one reads."""

import errno
import os

import pytest

import protocol as p
from profiling_daemon.daemon.runtimes import journal as journal_module
from profiling_daemon.daemon.runtimes.journal import Journal, Saved, note_entry, packet_entry
from protocol.codec import with_header
from protocol.packets import Header
from tests.recorded import RECORDINGS

METADATA = p.encode(p.Metadata(7, "camera"))
OPENING = note_entry({"name": "camera"}) + packet_entry(METADATA)


def timeline(body):
    return with_header(Header.TIMELINE_MESSAGES, body)


def selection(period_us, *uids):
    return p.encode(p.PeriodicSelection(period_us, uids))


class Daemon:
    """Has a journal: a new one, or else a file with these contents from an earlier daemon."""

    def __init__(self, path, contents):
        self.state = OPENING  # what a snapshot says
        self.given_to_keeper = []
        fd = None
        if contents is not None:
            path.write_bytes(contents)
            fd = os.open(path, os.O_RDWR)
        self.journal = Journal(fd, lambda: self.state, lambda: self.given_to_keeper.append(self.contents()))
        self.saved = self.journal.read()

    def contents(self):
        return os.pread(self.journal.fd, os.fstat(self.journal.fd).st_size, 0)


@pytest.fixture
def start(tmp_path):
    daemons = []

    def start(contents=None):
        daemons.append(Daemon(tmp_path / str(len(daemons)), contents))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.journal.close()


def test_the_first_entry_makes_a_file_for_the_keeper(start):
    daemon = start()
    assert daemon.saved == Saved()
    assert not daemon.journal.keep_unread(b"too soon")
    daemon.journal.append(OPENING)
    assert daemon.given_to_keeper == [OPENING]


def test_the_latest_note_and_packet_of_each_kind_are_read_with_every_timeline_packet(start):
    large = timeline(bytes(600_000))  # takes several reads and writes
    daemon = start(OPENING)
    daemon.journal.append(packet_entry(selection(1000, 1)) + timeline(b"conv"))
    daemon.journal.append(large + note_entry({"name": "renamed"}) + packet_entry(selection(2000, 2)))
    saved = start(daemon.contents()).saved
    assert saved.note == {"name": "renamed"}
    assert list(saved.packets.values()) == [METADATA, selection(2000, 2)]
    assert saved.structure == [timeline(b"conv"), large]


@pytest.mark.parametrize(
    "entry",
    [note_entry({"name": "lost"}), packet_entry(selection(1, 1)), timeline(b"lost")],
    ids=["note", "packet", "timeline"],
)
def test_an_entry_that_is_cut_short_anywhere_spoils_nothing_else(start, entry):
    whole = start(OPENING).saved
    for size in range(1, len(entry)):
        daemon = start(OPENING + entry[:size])
        assert daemon.saved == whole
        daemon.journal.append(timeline(b"next"))
        assert daemon.contents() == OPENING + timeline(b"next")


def test_a_later_releases_kind_of_entry_is_skipped(start):
    unknown = with_header(0xFC7F_0000, b"from the future")
    assert start(OPENING + unknown + timeline(b"conv")).saved == start(OPENING + timeline(b"conv")).saved


def test_a_snapshot_replaces_a_file_that_has_doubled_and_used_its_slack(start):
    daemon = start(OPENING)
    daemon.journal.append(timeline(bytes(len(OPENING) + 100)), slack=100)
    daemon.journal.append(timeline(b"conv"), slack=1000)
    assert daemon.given_to_keeper == []
    daemon.state = OPENING + timeline(b"pool")
    daemon.journal.append(timeline(b"pool"), slack=100)
    assert daemon.given_to_keeper == [daemon.state]
    daemon.journal.append(timeline(b"relu"), slack=100)
    assert start(daemon.contents()).saved.structure == [timeline(b"pool"), timeline(b"relu")]


def test_no_snapshot_is_taken_while_bytes_are_unread(start):
    daemon = start(OPENING)
    assert daemon.journal.keep_unread(timeline(bytes(1000)))
    daemon.journal.append(timeline(b"conv"), slack=0)
    assert daemon.given_to_keeper == []
    assert daemon.journal.keep_unread(b"")
    daemon.journal.append(timeline(b"pool"), slack=0)
    assert daemon.given_to_keeper == [OPENING]


@pytest.mark.parametrize(
    "unread",
    [timeline(b"half")[5:] + timeline(b"conv"), timeline(b"conv") + selection(1, 1) + timeline(b"half")[:-2]],
    ids=["starts in a packet", "ends in a packet"],
)
def test_timeline_packets_that_a_daemon_never_read_reach_each_later_one_once(start, unread):
    first = start(OPENING)
    for data in (timeline(b"read"), b"", unread[:9], unread[9:]):
        assert first.journal.keep_unread(data)
    second = start(first.contents())
    third = start(second.contents())
    assert second.saved.structure == third.saved.structure == [timeline(b"conv")]


def test_unread_bytes_are_bounded(start):
    journal = start(OPENING).journal
    kept = [journal.keep_unread(bytes(1 << 20)) for _ in range(12)]
    assert kept == [True] * 10 + [False] * 2  # 1 MiB of slack, 8 MiB more, and the write that passes them
    assert journal.keep_unread(b"")


def test_unread_bytes_are_refused_in_the_middle_of_an_append():
    answers = []

    def snapshot():
        answers.append(journal.keep_unread(b"from a signal handler"))
        return OPENING

    journal = Journal(None, snapshot, lambda: answers.append(journal.keep_unread(b"and again")))
    journal.append(OPENING)
    journal.close()
    assert answers == [False, False]


@pytest.mark.parametrize("write", [Journal.append, Journal.keep_unread])
def test_a_snapshot_mends_a_file_after_a_failed_write(start, monkeypatch, write):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    daemon = start(OPENING)
    with monkeypatch.context() as patch:
        patch.setattr(journal_module.os, "pwrite", fail)
        write(daemon.journal, timeline(b"conv"))
    assert not daemon.journal.keep_unread(timeline(b"pool"))
    daemon.state = OPENING + timeline(b"conv") + timeline(b"relu")
    daemon.journal.append(timeline(b"relu"))
    assert daemon.given_to_keeper == [daemon.state]


def test_a_journal_that_the_first_release_wrote(start):
    """Its `Journal` class wrote every kind of entry that it had, some overridden by later ones."""
    saved = start((RECORDINGS / "released.journal").read_bytes()).saved
    assert saved.note == {"name": "camera", "forbidden": False}
    assert list(saved.packets.values()) == [METADATA, selection(2000, 2)]
    assert saved.structure == [timeline(b"conv"), timeline(b"pool")]
