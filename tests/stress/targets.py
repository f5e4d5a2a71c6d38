"""What must hold for any bytes at all: a result, or one of our own errors."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import protocol as p
from profiling_daemon import CaptureError
from profiling_daemon.analysis import report
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.cli import dump
from profiling_daemon.client.capture import read_events, read_stream
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.exports import page, table, trace
from protocol.codec import schemas
from protocol.extension import RuntimeInfo
from protocol.framing import first_boundary
from tests.recorded import RECORDINGS

HEADERS = sorted(schemas("<"))


def seeds():
    """Real streams, cut to a size that mutates quickly."""
    paths = [path for path in sorted(RECORDINGS.iterdir()) if path.suffix != ".json"]
    ours = RECORDINGS / "version-1.capture"
    return [path.read_bytes()[:12_000] for path in paths] + [b"".join(read_stream(ours))]


def parser(data):
    """The first two bytes choose the packet and the byte order."""
    if len(data) >= 2:
        with contextlib.suppress(p.PeerError):
            p.decode(HEADERS[data[0] % len(HEADERS)], data[2:], "<>"[data[1] % 2])


def stream(data):
    """As the daemon reads a client, a runtime, and a runtime that it took back."""
    assert 0 <= first_boundary(data, "<") <= len(data)
    with contextlib.suppress(p.PeerError):
        list(p.Target().receive(data))
    source = TimelineSource(RuntimeInfo(1, 1, "", ""), None, lambda cause: None)
    with contextlib.suppress(p.PeerError):
        for packet in p.Host().receive(data):
            if isinstance(packet, p.TimelineDirectory):
                source.begin(packet)
            elif isinstance(packet, p.TimelineRun):
                source.check_clock(packet)
                source.sift(packet)
    source.restated()


def capture(data):
    """Every command that reads a file."""
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(CaptureError):
        (path := Path(file.name)).write_bytes(data)
        summary = report.summarize(path)
        json.dumps(report.document(summary), allow_nan=False)
        if len(data) % 4 == 0:
            page.render(summary, "")
        elif len(data) % 4 == 1:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                dump.dump(path)
        else:
            write = trace.write_perfetto if len(data) % 4 == 2 else table.write_csv
            write(PipeReader(2048).read(read_events(path)), io.BytesIO())


TARGETS = {target.__name__: target for target in (parser, stream, capture)}
