"""Recording, and reading what a report says."""

import signal
from collections import Counter

from profiling_daemon.analysis.report import document, summarize
from tests.waiting import TIMEOUT, wait_until


def report_of(path):
    return document(summarize(path))


def networks(report):
    return [network for runtime in report["runtimes"] for network in runtime["networks"]]


def inference_count(report):
    return sum(network["inferences"]["count"] for network in networks(report))


def layer_counts(report):
    counts = Counter()
    for network in networks(report):
        for layer in network["layers"]:
            counts[layer["name"]] += layer["count"]
    return dict(counts)


def record(processes, *args, name="recorded", **options):
    """Starts `record`, and returns once the daemon has acted on it."""
    recorder = processes.cli("record", "-o", name, *args, **options)
    wait_until(lambda: "recording to" in recorder.err() or recorder.poll() is not None)
    recorder.path = processes.home / name
    return recorder


def stop(recorder, number=signal.SIGINT):
    recorder.send_signal(number)
    assert recorder.wait(TIMEOUT) == 0, recorder.err()
    return report_of(recorder.path)
