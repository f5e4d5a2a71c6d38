"""Coverage-guided fuzzing: `python -m tests.stress.fuzz parser|stream|capture [libFuzzer's options]`."""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["protocol", "profiling_daemon"]):
    import protocol as p
    from tests.stress.targets import HEADERS, TARGETS, seeds

BOUNDS = ["-timeout=5", "-rss_limit_mb=1024", "-malloc_limit_mb=128", "-max_len=65536"]


def main(name, *options):
    warnings.simplefilter("error", RuntimeWarning)  # an overflow in NumPy is a wrong number
    corpus = seeds()
    if name == "parser":
        frames = [frame for data in corpus if not data[0] for frame in p.Host().framer.feed(data)]
        corpus = {bytes([HEADERS.index(f.header), 0]) + f.body for f in frames if not isinstance(f, p.TimelineRun)}
    with tempfile.TemporaryDirectory() as directory:
        for number, data in enumerate(corpus):
            Path(directory, str(number)).write_bytes(data)
        atheris.Setup([sys.argv[0], *BOUNDS, *options, directory], TARGETS[name])
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
