"""How each program is started, and how it is asked for one inference.

A client is a context manager that takes the running program, and gives `ask(plant, tokens)`. That returns the seconds
that the inference took by the program's own clock.
"""

import contextlib
import json
import random
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.planted.plants import CAUSES, Plant
from benchmarks.planted.scoring import OTHER_NETWORK

_SOCKET = "server"  # in the working directory
_OTHER_TOKENS = 16
_OTHER_MEAN_PAUSE = 0.05


@dataclass(frozen=True)
class Program:
    name: str
    command: list
    client: Callable
    plants: tuple


def programs(classifier):
    """By a short key. `classifier` is the compiled Arm NN example."""

    def python(module):
        return [sys.executable, "-m", f"benchmarks.planted.programs.{module}", _SOCKET]

    armnn = [classifier, "--interactive", 1, "--timeline", 1, "--size", 64, "--pause-us", 0]
    return {
        "pytorch": Program("PyTorch", python("pytorch"), _on_stdin, (*CAUSES,)),
        "threads": Program("Threaded server", python("threaded_server"), _on_socket, (*CAUSES,)),
        "asyncio": Program("asyncio server", python("asyncio_server"), _on_socket, (*CAUSES, Plant.BUSY_TASK)),
        "armnn": Program("Arm NN", armnn, _on_classifier, (Plant.NEIGHBOURS, Plant.LIMIT, Plant.STOP)),
    }


def _exchange(writer, reader, line):
    print(line, file=writer, flush=True)
    answer = reader.readline()
    assert answer, "the program has ended"
    return answer


@contextlib.contextmanager
def _on_stdin(process):
    def ask(plant, tokens):
        return float(_exchange(process.stdin, process.stdout, json.dumps({"plant": plant, "tokens": tokens})))

    yield ask


@contextlib.contextmanager
def _on_classifier(process):
    def ask(plant, tokens):
        answer = _exchange(process.stdin, process.stdout, 1)  # "1 inferences in 0.018 s, 0 retried"
        return float(answer.split()[3])

    yield ask


@contextlib.contextmanager
def _on_socket(process):
    """A second client asks at random times meanwhile, so requests overlap as they do in a service."""
    done = threading.Event()

    def other_client():
        pauses = random.Random(0)
        with _connection(OTHER_NETWORK) as ask:
            while not done.wait(pauses.expovariate(1 / _OTHER_MEAN_PAUSE)):
                ask(Plant.NOTHING, _OTHER_TOKENS)

    other = threading.Thread(target=other_client)
    other.start()
    try:
        with _connection("request") as ask:
            yield ask
    finally:
        done.set()
        other.join()


@contextlib.contextmanager
def _connection(network):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_SOCKET)
        with connection.makefile("rw") as stream:

            def ask(plant, tokens):
                request = {"network": network, "plant": plant, "tokens": tokens}
                return float(_exchange(stream, stream, json.dumps(request)))

            yield ask
