"""`diff` on captures of many runtimes, which all have the same network and no name in common."""

from pathlib import Path

from benchmarks.harness import Row, medians
from benchmarks.reading import command
from protocol.extension import RuntimeInfo
from tests.scripts import Script, Span, daemon_stream


def capture(path, runtimes):
    script = Script()
    for start in range(10**9, 10**9 + 10**6, 10**5):
        layers = [Span(f"layer{n}", start + 1000 * n, start + 1000 * n + 900) for n in range(5)]
        script.run(Span("net", start, start + 5000, children=layers))
    timeline = script.timeline()
    names = {number: f"{path.stem}-worker-{number}" for number in range(1, runtimes + 1)}
    path.write_bytes(daemon_stream({RuntimeInfo(n, n, name, name): timeline for n, name in names.items()}))
    return path


def matching(bench):
    def side(runtimes):
        paths = [capture(Path(bench.name, f"{name}.{runtimes}"), runtimes) for name in ("old", "new")]
        return lambda: command("diff", *paths)

    (few, _), (many, _) = medians(side(100), side(1000), runs=3)
    ratio = many / few
    yield Row("`diff` on 1,000 runtimes", f"{many:.1f} s", f"100 runtimes, {few:.1f} s", ratio, "≤ 12×", ratio <= 12)
