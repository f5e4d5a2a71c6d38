import random
import resource
import signal
import struct

import pytest
import zstandard

from profiling_daemon import CaptureError
from profiling_daemon.client.capture import CaptureWriter
from tests.peers import packets_of
from tests.processes import cli, cli_json, limit
from tests.recorded import RECORDINGS, recording
from tests.reports import inference_count, layer_counts, networks, record, report_of, stop
from tests.timelines import LAYERS, Player
from tests.waiting import TIMEOUT, wait_until


@pytest.fixture
def frames(home):
    """A capture with a frame for each packet, and where each frame ends."""
    writer, ends = CaptureWriter(home / "whole"), []
    for packet in packets_of("conv.pipe"):
        writer.write(packet)
        writer.flush()
        ends.append(writer.size)
    writer.finish()
    writer.close()
    return writer.path.read_bytes(), ends


def read(home, data):
    (home / "file").write_bytes(data)
    return report_of(home / "file")


def test_version_1_opens():
    """Every later release must pass this with the same file."""
    report = report_of(RECORDINGS / "version-1.capture")
    armnn, python = report["runtimes"]
    assert (report["complete"], armnn["process"], python["process"]) == (True, "classifier", "camera")
    assert layer_counts({"runtimes": [armnn]}) == dict.fromkeys(LAYERS, 10)
    assert [(n["name"], n["inferences"]["count"]) for n in python["networks"]] == [("detect", 3)]
    assert [m["name"] for m in python["networks"][0]["inferences"]["measurements"]] == ["CpuTimer/CPU time"]
    assert [counter["total"] for counter in report["counters"] if counter["name"] == "Frames"] == [3]
    assert [network["inferences"]["total_ns"] for network in networks(report)] == [3770617, 108393]


def test_zstd_alone_recovers_the_stream(frames):
    reader = zstandard.ZstdDecompressor().stream_reader(frames[0], read_across_frames=True)
    assert reader.readall() == recording("conv.pipe")


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_everything_before_the_damage_is_read_and_the_place_is_given(home, frames, damage):
    data, ends = frames
    for place in random.Random(1).sample(range(ends[4], ends[-1]), 60):
        broken = data[:place] if damage == "cut" else data[:place] + bytes([data[place] ^ 0x44]) + data[place + 1 :]
        report, whole = read(home, broken), [end for end in ends if end <= place]
        assert inference_count(report) == (len(whole) - 5) // 3
        assert not report["complete"]
        assert f"at byte {whole[-1]}" in report["losses"][0]["message"]


def test_a_cut_file_of_armnns_own_gives_the_place(home):
    report = read(home, recording("conv.pipe")[:7000])
    assert inference_count(report) == 1
    assert report["losses"][0]["message"] == "the file is cut short in the packet at byte 6747"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"name,time\n" * 9, "is not one"),
        (lambda data: data[:20], "is cut short"),
        (lambda data: data[:32] + struct.pack("<I", 2) + data[36:], "has capture format 2.*Upgrade"),
    ],
)
def test_other_files_are_named_for_what_they_are(home, frames, change, message):
    with pytest.raises(CaptureError, match=message):
        read(home, change(frames[0]))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_finishes_the_file(daemon, fake, processes, number):
    recorder = record(processes)
    Player(fake()).infer(9)
    report = stop(recorder, number)
    assert (report["complete"], inference_count(report)) == (True, 9)


def test_a_killed_recorder_leaves_a_file_that_opens(daemon, fake, processes):
    recorder = record(processes)
    Player(fake()).infer(9)
    wait_until(lambda: inference_count(report_of(recorder.path)) == 9)
    recorder.kill()
    report = cli_json("report", recorder.path)
    assert (report["complete"], inference_count(report), report["losses"][0]["source"]) == (False, 9, "file")


def test_a_recorder_that_runs_out_of_room_says_so_and_its_file_opens(daemon, fake, processes):
    recorder = record(processes, preexec_fn=limit(resource.RLIMIT_FSIZE, 400_000))
    Player(fake()).infer(5000)
    assert recorder.wait(TIMEOUT) == 1
    assert "What was written before still opens" in recorder.err()
    assert 400 < inference_count(report_of(recorder.path)) < 5000


def test_an_existing_file_is_overwritten_only_with_force(daemon, fake, processes, home):
    (home / "file").write_text("mine")
    assert "--force" in cli("record", "-o", "file", status=1).stderr
    cli("record", "-o", "file", "--force", "--connect", f"unix:{home}/nobody", status=1)
    assert (home / "file").read_text() == "mine"
    (home / "file").chmod(0o600)
    recorder = record(processes, "--force", name="file")
    Player(fake()).infer(9)
    assert (home / "file").read_text() == "mine"
    assert inference_count(stop(recorder)) == 9
    assert ((home / "file").stat().st_mode & 0o777, list(home.glob("*.partial"))) == (0o600, [])


def test_a_signal_stops_a_recorder_whose_link_is_slow(daemon, processes):
    recorder = record(processes)
    daemon.process.send_signal(signal.SIGSTOP)  # the slowest link of all
    report = stop(recorder)
    assert [loss["message"] for loss in report["losses"] if "a signal stopped the recording" in loss["message"]]
    assert "reconnecting" not in recorder.err()
