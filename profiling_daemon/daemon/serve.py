"""Starts the daemon, and stops it cleanly."""

import asyncio
import contextlib
import dataclasses
import json
from typing import Any

from profiling_daemon.address import ARMNN_ADDRESS
from profiling_daemon.backends.host import HostContext
from profiling_daemon.backends.sensors import SensorContext
from profiling_daemon.daemon import keeper, logs, systemd
from profiling_daemon.daemon.clients.listeners import check_addresses, open_listeners
from profiling_daemon.daemon.collector import Collector
from profiling_daemon.daemon.config import Config
from profiling_daemon.daemon.hub import Hub
from profiling_daemon.daemon.logs import log
from profiling_daemon.daemon.lookout import lookout
from profiling_daemon.daemon.runtimes.plugins import find_plugins
from profiling_daemon.version import __version__

_FIRST_CLIENT_SECONDS = 30
_FAREWELL_SECONDS = 2


def check(config: Config) -> str:
    """Gives the settings as JSON, or raises what start-up would.

    Plug-ins' options are left out, since they may be secret.
    """
    check_addresses(config)
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    settings |= {
        "limits": dataclasses.asdict(config.limits),
        "backends": list(find_plugins(config)),
    }
    return json.dumps(settings, indent=2, default=str)


async def serve(config: Config, stop: asyncio.Event, until_idle: bool = False) -> None:
    """Runs until `stop` is set or, with `until_idle`, the last client leaves.

    Raises `ProfilingError` if it cannot start.
    """
    config = dataclasses.replace(config, runtime_sockets=config.runtime_sockets or (ARMNN_ADDRESS,))
    loop = asyncio.get_running_loop()
    log_limit = logs.RateLimit(config.limits.log_lines_per_minute)
    logs.configure(config.log_level, log_limit)
    loop.set_exception_handler(_log_fault)
    check_addresses(config)
    plugins = find_plugins(config)
    keeper.raise_descriptor_limit()
    notifier = systemd.Notifier()
    last_status = ""
    idle_deadline = loop.call_later(_FIRST_CLIENT_SECONDS, stop.set) if until_idle else None

    def on_change() -> None:
        nonlocal last_status
        status = f"STATUS=runtimes: {len(hub.runtimes.sources)}, clients: {len(hub.clients)}"
        if status != last_status:
            last_status = status
            notifier.send(status)
        if idle_deadline and hub.clients:
            idle_deadline.cancel()
        elif idle_deadline and idle_deadline.cancelled():  # it had clients, and the last has left
            stop.set()

    hub = Hub(config, log_limit, on_change)
    hub.service.add(HostContext())
    hub.service.add(SensorContext())
    await hub.keeper.open()
    with contextlib.ExitStack() as stack:
        listeners = open_listeners(config, stack, keeper.listen)
        collector = Collector(
            is_harmless=lambda: not any(source.info.timeline for source in hub.runtimes.sources),
            departed_bytes=lambda: hub.clients.flight_recorder.departed_bytes,
        )
        stack.enter_context(lookout.on_duty(after_turn=collector.collect_if_due))
        hub.keeper.start()
        for name, target in plugins.items():
            hub.runtimes.start_plugin(name, target)
        hub.keeper.receive()
        accepting = [loop.create_task(hub.accept_clients(listener)) for listener in listeners]
        log.info(
            "listening",
            clients=[str(listener.address) for listener in listeners],
            runtimes=[str(address) for address in config.runtime_sockets],
            keeper=hub.keeper.pid,
            version=__version__,
        )
        on_change()
        notifier.send("READY=1")
        notifier.feed_watchdog()
        await stop.wait()
        hub.keeper.for_good = until_idle and not hub.clients
        notifier.send("STOPPING=1")
        for task in accepting:
            task.cancel()
        await asyncio.wait(accepting)
    await _stop(hub)


async def _stop(hub: Hub) -> None:
    """Stops runtimes first, so that clients are sent their last data."""
    hub.runtimes.stop()
    clients = list(hub.clients)
    for client in clients:
        client.finish("the daemon is stopping")
    await hub.keeper.close()
    if clients:
        await asyncio.wait([client.closed for client in clients], timeout=_FAREWELL_SECONDS)
    log.info("stopped", runtimes_left_with_keeper=len(hub.runtimes))


def _log_fault(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    log.error("a fault in the daemon", cause=context["message"], exc_info=context.get("exception"))
