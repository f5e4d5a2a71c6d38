"""`status` and `counters`."""

import json
from pathlib import Path
from typing import Any

from profiling_daemon.address import Address
from profiling_daemon.cli.tables import cell, console, table
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.quantities import format_duration, format_size, plural

HOW_TO_CONNECT = (
    "An Arm NN program connects if it sets m_ProfilingOptions.m_EnableProfiling and starts after the daemon; "
    "a Python program, if it makes a profiling_daemon.Runtime()."
)


async def counters(address: Address | None, tls: Path | None, as_json: bool) -> None:
    async with DaemonConnection(address, tls) as connection:
        found = connection.decoder.table.counters
    if as_json:
        details = ("counter_set", "multiplier", "description")
        print(
            json.dumps(
                [c.describe() | {key: getattr(c, key) for key in details} for c in found], indent=2
            )
        )
        return
    rows = ((c.category, c.title, c.describe()["kind"], c.units, c.description) for c in found)
    console().print(table(["Category", "Counter", "Kind", "Units", "Description"], rows))


async def status(address: Address | None, tls: Path | None, as_json: bool) -> None:
    async with DaemonConnection(address, tls) as connection:
        document = await connection.status()
    if as_json:
        print(json.dumps(document, indent=2))
        return
    out, totals = console(), document["totals"]
    keeper = f"keeper pid {document['keeper_pid']}" if document["keeper_pid"] else "NO KEEPER"
    headline = f"profiling-daemon {document['version']} at {connection.address}: pid {document['pid']}, {keeper}"
    out.print(cell(f"{headline}, up {format_duration(document['uptime_s'] * 1e9)}"), end="\n\n")
    if document["runtimes"]:
        headers = ["Process", ">Pid", "State", "Timeline", ">Counters", ">Received"]
        out.print(table(headers, map(_runtime_row, document["runtimes"])))
    else:
        out.print(
            cell(f"No runtimes on {', '.join(document['runtime_sockets'])}. {HOW_TO_CONNECT}")
        )
    out.line()
    out.print(
        table(["Backend", ">Counters"], ((b["name"], b["counters"]) for b in document["backends"]))
    )
    out.line()
    out.print(
        table(
            ["Client", ">Period", "Timeline", ">Queued", ">Dropped"],
            map(_client_row, document["clients"]),
        )
    )
    out.line()
    for item in document["runtimes"] + document["backends"]:
        if item["reason"]:
            out.print(cell(f"{item['name']}: {item['reason']}", "yellow"))
    for item in document["runtimes"]:
        if item["discarded_bytes"] or item["malformed_packets"]:
            malformed = plural(item["malformed_packets"], "malformed packet")
            out.print(
                cell(
                    f"{item['name']}: {format_size(item['discarded_bytes'])} discarded, {malformed}",
                    "yellow",
                )
            )
    out.print(
        f"Since the start: {format_size(totals['received_bytes'])} received, "
        f"{format_size(totals['discarded_bytes'])} discarded, "
        f"{format_size(totals['dropped_bytes'])} dropped for slow clients, "
        f"{plural(totals['malformed_packets'], 'malformed packet')}. "
        f"The flight recorder holds {format_size(document['flight_recorder_bytes'])}."
    )


def _runtime_row(runtime: dict[str, Any]) -> list[object]:
    timeline = f"on ({runtime['timeline']})" if runtime["timeline"] else "off"
    texts = [runtime[key] for key in ("process", "pid", "state")]
    return [*texts, timeline, runtime["counters"], format_size(runtime["received_bytes"])]


def _client_row(client: dict[str, Any]) -> list[object]:
    period = format_duration(client["period_us"] * 1000) if client["period_us"] else None
    sizes = [format_size(client[key]) for key in ("queued_bytes", "dropped_bytes")]
    return [client["peer"], period, client["timeline"], *sizes]
