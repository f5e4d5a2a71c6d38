"""Gives a runtime the id and the name by which clients know it. Both last over restarts."""

import dataclasses
import socket
import time
from typing import Any

from profiling_daemon.daemon.runtimes.origin import Peer, process_key
from profiling_daemon.daemon.runtimes.surroundings import RuntimeSurroundings
from profiling_daemon.service.catalog import identifier, unique_name
from protocol.extension import UNKNOWN_TIME, RuntimeInfo
from protocol.packets import ByteOrder, Metadata
from protocol.producer import Producer

_MAX_TEXT = 128


def identify(
    surroundings: RuntimeSurroundings,
    sock: socket.socket,
    peer: Peer,
    metadata: Metadata,
    order: ByteOrder,
    note: dict[str, Any],
) -> RuntimeInfo:
    """Describes a runtime that has greeted. `note` is an earlier daemon's, or empty."""
    runtime_id = note.get("id") or surroundings.new_runtime_id()
    pid = peer.pid or metadata.pid
    if peer.plugin:
        process = peer.plugin
        name = peer.plugin
        key = 0
    else:
        process = metadata.process[:_MAX_TEXT]
        name = note.get("name") or f"{process}_{pid}"
        key = note.get("process_key") or process_key(sock, peer.pid, runtime_id)
    return RuntimeInfo(
        id=runtime_id,
        pid=pid,
        name=unique_name(identifier(name), surroundings.service.backends),
        process=process,
        software=metadata.software[:_MAX_TEXT],
        big_endian=order == ">",
        plugin=bool(peer.plugin),
        process_key=key,
        connected_ns=note.get("connected_ns", UNKNOWN_TIME) if note else time.monotonic_ns(),
        abilities=Producer.from_metadata(metadata).ability_names,
    )


def renamed(
    surroundings: RuntimeSurroundings, info: RuntimeInfo, metadata: Metadata
) -> RuntimeInfo:
    """Describes a runtime that has greeted again. It is `info` itself unless the name is new."""
    process = metadata.process[:_MAX_TEXT]
    if process == info.process:
        return info
    name = unique_name(identifier(f"{process}_{info.pid}"), surroundings.service.backends)
    return dataclasses.replace(info, name=name, process=process)
