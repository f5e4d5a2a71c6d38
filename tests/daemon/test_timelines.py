"""Relaying, activation and the flight recorder."""

import os
import signal

import protocol as p
from protocol import extension as x
from tests.peers import packets_of
from tests.processes import cli, cli_json
from tests.reports import layer_counts, record, stop
from tests.timelines import LAYERS, Player

FOLLOW_ALL = x.FollowCounters(10_000, ())


def commands(runtime, client):
    """What the runtime has been told about its timeline. A new selection marks the end of it."""
    client.send(x.FollowCounters(period := 20_000 + len(runtime.received), ()))
    runtime.expect(p.PeriodicSelection, lambda selection: selection.period_us == period)
    return [type(packet) for packet in runtime.all(p.ActivateTimeline | p.DeactivateTimeline)]


def test_timeline_packets_pass_through_unchanged(daemon, fake, raw):
    client, runtime = raw(x.FollowTimelines()), fake(process=None)
    client.sync()
    packets = packets_of("two-threads.pipe")
    runtime.send(*packets)
    runtime.sock.close()
    client.expect(x.RuntimeLeft)
    sent = b"".join(packet for packet in packets if packet.startswith(b"\0\0\1\4"))
    assert b"".join(run.data for run in client.all(p.TimelineRun)) == sent


def test_only_a_request_activates_and_the_last_such_client_undoes_it(daemon, fake, raw):
    runtime, follower = fake("a"), raw(x.FollowTimelines())
    assert commands(runtime, follower) == []
    first, second = raw(p.ActivateTimeline()), raw(p.ActivateTimeline())
    first.sync(), second.sync()
    first.send(p.DeactivateTimeline())
    first.sync()
    assert commands(runtime, follower) == [p.ActivateTimeline]
    second.sock.close()
    runtime.expect(p.DeactivateTimeline)


def test_activation_reaches_a_later_runtime_with_its_acknowledgement(daemon, fake, raw):
    raw(p.ActivateTimeline()).sync()
    runtime = fake(process=None)
    runtime.send(p.Metadata(1, "late"))
    assert runtime.sock.recv(4096) == p.encode(p.Acknowledgement()) + p.encode(p.ActivateTimeline())


def test_a_timeline_that_the_application_turned_on_is_left_alone(daemon, fake, raw):
    runtime = fake("a")
    Player(runtime).infer(1)
    daemon.runtimes(1, timeline="application")
    client = raw(p.ActivateTimeline(), p.DeactivateTimeline())
    assert commands(runtime, client) == []


def test_pid_limits_activation_and_what_is_recorded(daemon, fake, raw, processes):
    bystander = fake("a")
    program = processes.python("import profiling_daemon, signal; runtime = profiling_daemon.Runtime(); signal.pause()")
    daemon.runtimes(2, state="profiled")
    recorder = record(processes, "--timeline", "--pid", program.pid)
    daemon.runtimes(1, pid=program.pid, timeline="daemon")
    assert commands(bystander, raw()) == []
    assert [runtime["pid"] for runtime in stop(recorder)["runtimes"]] == [program.pid]


def test_armnn_counters_are_deselected_before_activation_and_clients_are_told_why(daemon, fake, raw):
    runtime, watcher = fake("a", info="ArmNN"), raw(FOLLOW_ALL)
    runtime.selected()
    activator = raw(p.ActivateTimeline())
    assert [runtime.next(), runtime.next()] == [p.PeriodicSelection(), p.ActivateTimeline()]
    assert "suspended while its timeline flows" in watcher.expect(x.Refusal).reason
    activator.sock.close()
    assert [runtime.next(), runtime.next()] == [p.DeactivateTimeline(), p.PeriodicSelection(10_000, (0,))]
    assert watcher.expect(x.Refusal).reason == ""


def test_a_flag_lifts_the_rule_on_counters(serve, fake, raw):
    serve("--counters-with-timeline")
    runtime = fake("a", info="ArmNN")
    raw(FOLLOW_ALL)
    runtime.selected()
    raw(p.ActivateTimeline())
    assert runtime.next() == p.ActivateTimeline()


def test_a_client_that_joins_late_gets_every_name(daemon, fake, processes):
    player = Player(fake())
    player.infer(3000)
    daemon.runtimes(1, timeline_bytes=player.sent)
    recorder = record(processes)
    player.infer(20)
    report = stop(recorder)
    assert (report["complete"], layer_counts(report)) == (True, dict.fromkeys(LAYERS, 20))


def test_the_flight_recorder_keeps_names_however_often_it_wraps(serve, fake):
    daemon = serve(config="[limits]\nflight_recorder = '1MiB'")
    player = Player(fake())
    player.infer(5000)
    daemon.runtimes(1, timeline_bytes=player.sent)
    assert player.sent > 10 << 20 > 1 << 20 >= daemon.status()["flight_recorder_bytes"]
    assert "the daemon holds only the last" in cli("record", "--last", "1h", "-o", "past").stderr
    report = cli_json("report", "past")
    counts = layer_counts(report)
    assert counts.keys() == set(LAYERS)
    assert all(100 < count < 500 for count in counts.values())
    assert report["complete"]
    assert report["runtimes"][0]["last_inference"]["age_ns"] > 0


def test_the_flight_recorder_keeps_a_runtime_that_has_left(daemon, fake):
    runtime = fake()
    Player(runtime).infer(7)
    runtime.sock.close()
    daemon.runtimes(0)
    cli("record", "--last", "1m", "-o", "past")
    report = cli_json("report", "past")
    assert (report["runtimes"][0]["pid"], layer_counts(report)) == (os.getpid(), dict.fromkeys(LAYERS, 7))


def test_an_empty_flight_recorder_says_how_to_turn_a_timeline_on(serve, fake):
    daemon = serve(config="[limits]\nflight_recorder = 0")
    player = Player(fake())
    player.infer(3)
    daemon.runtimes(1, timeline_bytes=player.sent)
    assert "Turn one on with `record --timeline`" in cli("record", "--last", "10s", "-o", "past").stderr


def test_a_stalled_client_loses_only_old_timeline_data_and_is_told_how_much(serve, fake, raw):
    daemon = serve(config="[limits]\nclient_queue = '2MiB'")
    stalled, reading = raw(FOLLOW_ALL, x.FollowTimelines()), raw(x.FollowTimelines())
    stalled.sync(), reading.sync()
    runtime = fake("a")
    runtime.selected()
    player = Player(runtime)
    for _ in range(40):
        player.infer(100)
        runtime.count(3)
        reading.sync()
    stalled.sync()

    assert (reading.timeline_bytes(), reading.all(x.Gap)) == (player.sent, [])
    dropped = sum(gap.bytes for gap in stalled.all(x.Gap))
    assert 0 < dropped == daemon.status()["totals"]["dropped_bytes"]
    assert stalled.timeline_bytes() + dropped == player.sent
    assert stalled.all(p.TimelineRun)[-1].data.endswith(reading.all(p.TimelineRun)[-1].data[-100:])
    assert stalled.sums()["a"] == 120


def test_a_stalled_recorder_still_names_a_network_whose_declaration_was_dropped(serve, fake, processes):
    daemon = serve(config="[limits]\nclient_queue = '1MiB'")
    recorder = record(processes)
    recorder.send_signal(signal.SIGSTOP)
    Player(fake(process="filler")).infer(1000)
    player = Player(fake())
    player.infer(3000)
    daemon.runtimes(1, timeline_bytes=player.sent)
    recorder.send_signal(signal.SIGCONT)
    report = stop(recorder)
    assert {loss["source"] for loss in report["losses"]} == {"daemon"}
    assert layer_counts({"runtimes": report["runtimes"][1:]}).keys() == set(LAYERS)
