"""`status` and `counters`: each asks the daemon once, and prints the answer."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from profiling_daemon.address import Address
from profiling_daemon.cli.tables import cell, console, table
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import Counter
from profiling_daemon.exports.grid import figure_columns, text_columns
from profiling_daemon.quantities import format_duration, format_size, plural

HOW_TO_CONNECT = (
    "An Arm NN program connects if it sets m_ProfilingOptions.m_EnableProfiling and starts after "
    "the daemon; a Python program, if `profiling-daemon exec` starts it or it makes a "
    "profiling_daemon.Runtime()."
)

_COUNTER_COLUMNS = text_columns("Counter", "Kind", "Units", "Description")
_RUNTIME_COLUMNS = [
    *text_columns("Process"),
    *figure_columns("Pid"),
    *text_columns("State", "Timeline"),
    *figure_columns("Counters", "Received"),
]
_BACKEND_COLUMNS = [*text_columns("Backend"), *figure_columns("Counters")]
_CLIENT_COLUMNS = [
    *text_columns("Client"),
    *figure_columns("Period"),
    *text_columns("Timeline"),
    *figure_columns("Queued", "Dropped"),
]

JsonObject = dict[str, Any]


async def counters(address: Address | None, tls: Path | None, as_json: bool) -> None:
    async with DaemonConnection(address, tls) as connection:
        found = connection.decoder.table.counters
    if as_json:
        print(json.dumps([_counter_json(counter) for counter in found], indent=2))
        return
    # A category is a heading, since a column would fold the name that a pattern needs whole.
    out = console()
    for category, members in itertools.groupby(found, lambda counter: counter.category):
        out.print(cell(category, "bold underline"), soft_wrap=True)
        out.print(table(_COUNTER_COLUMNS, map(_counter_row, members)))
        out.line()


def _counter_json(counter: Counter) -> JsonObject:
    return {
        **counter.describe(),
        "counter_set": counter.counter_set,
        "multiplier": counter.multiplier,
        "description": counter.description,
    }


def _counter_row(counter: Counter) -> list[object]:
    return [counter.title, counter.describe()["kind"], counter.units, counter.description]


async def status(address: Address | None, tls: Path | None, as_json: bool) -> None:
    async with DaemonConnection(address, tls) as connection:
        document = await connection.status()
    if as_json:
        print(json.dumps(document, indent=2))
        return
    out = console()
    out.print(cell(_headline(document, connection.address)))
    out.line()
    if document["runtimes"]:
        out.print(table(_RUNTIME_COLUMNS, map(_runtime_row, document["runtimes"])))
    else:
        sockets = ", ".join(document["runtime_sockets"])
        out.print(cell(f"No runtimes on {sockets}. {HOW_TO_CONNECT}"))
    out.line()
    out.print(table(_BACKEND_COLUMNS, map(_backend_row, document["backends"])))
    out.line()
    out.print(table(_CLIENT_COLUMNS, map(_client_row, document["clients"])))
    out.line()
    for runtime in document["runtimes"]:
        for note in runtime.get("notes", ()):  # the first release's daemon has none
            out.print(cell(f"{runtime['name']}: {note['text']}"))
    for warning in _warnings(document):
        out.print(cell(warning, "yellow"))
    out.print(_totals(document))


def _headline(document: JsonObject, address: Address | None) -> str:
    daemon = f"profiling-daemon {document['version']} at {address}"
    keeper = f"keeper pid {document['keeper_pid']}" if document["keeper_pid"] else "NO KEEPER"
    uptime = format_duration(document["uptime_s"] * 1e9)
    return f"{daemon}: pid {document['pid']}, {keeper}, up {uptime}"


def _runtime_row(runtime: JsonObject) -> list[object]:
    return [
        runtime["process"],
        runtime["pid"],
        runtime["state"],
        f"on ({runtime['timeline']})" if runtime["timeline"] else "off",
        runtime["counters"],
        format_size(runtime["received_bytes"]),
    ]


def _backend_row(backend: JsonObject) -> list[object]:
    return [backend["name"], backend["counters"]]


def _client_row(client: JsonObject) -> list[object]:
    return [
        client["peer"],
        format_duration(client["period_us"] * 1000) if client["period_us"] else None,
        client["timeline"],
        format_size(client["queued_bytes"]),
        format_size(client["dropped_bytes"]),
    ]


def _warnings(document: JsonObject) -> Iterator[str]:
    """Why counters do not flow, and whose data the daemon could not use."""
    for source in document["runtimes"] + document["backends"]:
        if source["reason"]:
            yield f"{source['name']}: {source['reason']}"
    for runtime in document["runtimes"]:
        if runtime["discarded_bytes"] or runtime["malformed_packets"]:
            discarded = format_size(runtime["discarded_bytes"])
            malformed = plural(runtime["malformed_packets"], "malformed packet")
            yield f"{runtime['name']}: {discarded} discarded, {malformed}"


def _totals(document: JsonObject) -> str:
    totals = document["totals"]
    return (
        f"Since the start: {format_size(totals['received_bytes'])} received, "
        f"{format_size(totals['discarded_bytes'])} discarded, "
        f"{format_size(totals['dropped_bytes'])} dropped for slow clients, "
        f"{plural(totals['malformed_packets'], 'malformed packet')}. "
        f"The flight recorder holds {format_size(document['flight_recorder_bytes'])}."
    )
