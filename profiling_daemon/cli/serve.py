"""`serve`: runs the daemon.

It runs in a fresh interpreter, since the argument parser would hold a quarter of its memory.
"""

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from profiling_daemon.address import Address
from profiling_daemon.cli.guard import guarded

Flags = dict[str, Any]  # those that were given, as JSON can hold them


def become_daemon(flags: Flags) -> NoReturn:
    """Replaces this process with the daemon. Its pid and descriptors stay, as systemd needs."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, json.dumps(flags)])


def serve(flags: Flags) -> None:
    """Runs the daemon with its configuration file's settings, which `flags` override."""
    from profiling_daemon.cli import loop
    from profiling_daemon.daemon import serve as daemon
    from profiling_daemon.daemon.config import Config, load

    settings = load(Path(flags["config"])) if "config" in flags else Config()
    listen = tuple(map(Address.parse, flags.get("listen", ())))
    runtime_sockets = tuple(map(Address.parse, flags.get("runtime_socket", ())))
    settings = dataclasses.replace(
        settings,
        listen=listen or settings.listen,
        runtime_sockets=runtime_sockets or settings.runtime_sockets,
        tls=Path(flags["tls"]) if "tls" in flags else settings.tls,
        counters_with_timeline=flags.get("counters_with_timeline", settings.counters_with_timeline),
    )

    async def main() -> None:
        await daemon.serve(settings, loop.stop_event(), flags.get("until_idle", False))

    if flags.get("check"):
        print(daemon.check(settings))
    else:
        loop.run(main())


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text("profiling-daemon")  # its name in `ps` and `ss`
    guarded(lambda: serve(json.loads(sys.argv[1])))
