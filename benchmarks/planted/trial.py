"""Runs one program under `profiling-daemon run`, plants spikes in it, and notes which inference got which."""

import contextlib
import dataclasses
import json
import os
import random
import signal
import statistics
import subprocess
import threading
import time

from benchmarks.planted.plants import Plant
from benchmarks.planted.scoring import NEIGHBOUR, Planting
from tests.limits import Neighbour, limit_above
from tests.processes import CLI, ROOT

_WARM_UP = 30  # inferences
_BETWEEN_PLANTS = 6  # inferences
_PAUSE_SECONDS = 0.005
_USUAL_TOKENS = (12, 20)
_LONG_TOKENS = (200, 256)
_NEIGHBOURS_PER_CORE = 4
_CROWDED_SECONDS = 0.3
_STOPPED_SECONDS = 0.08
_NO_LIMIT_US = 1_000_000  # ten cores
_LEAST_QUOTA_US = 1000  # that the kernel takes
# The program says its pid, and waits to be put in its cgroup, where a service would be from its start.
_HELD = ["sh", "-c", 'echo $$; read go; exec "$@"', "sh"]


def trial(bench, program, capture, rounds, seed):
    """Gives each of the program's plants `rounds` times, in random order. Returns the plantings."""
    chance = random.Random(seed)
    plants = list(program.plants) * rounds
    chance.shuffle(plants)
    with bench.scene() as (processes, namespace):
        cores = sorted(os.sched_getaffinity(0))[:2]
        pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
        run = [*CLI, "run", "-o", capture, "--force", "--hide-command", "--"]
        process = processes.start(
            namespace.command(*run, *pinned, *_HELD, *program.command),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
        )
        pid = int(process.stdout.readline())
        with limit_above(pid) as set_quota, _neighbours(processes, cores) as neighbours:
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "ready\n", process.err()
            with program.client(process) as ask:
                plantings = _Planter(ask, chance, pid, neighbours, set_quota).plant_all(plants)
            process.communicate()
        assert process.returncode == 0, process.err()
    return plantings


@contextlib.contextmanager
def _neighbours(processes, cores):
    """A core is shared among cgroups before it is among processes, so each gets a cgroup, as the program has."""
    with contextlib.ExitStack() as cgroups:
        neighbours = [Neighbour(processes, NEIGHBOUR.encode(), core) for core in cores * _NEIGHBOURS_PER_CORE]
        for neighbour in neighbours:
            cgroups.enter_context(limit_above(neighbour.pid))
        yield neighbours


def save(plantings, path):
    lines = [json.dumps(dataclasses.asdict(planting)) + "\n" for planting in plantings]
    path.write_text("".join(lines))


def load(path):
    return [Planting(**json.loads(line)) for line in path.read_text().splitlines()]


class _Planter:
    """Asks for inferences, and makes the plants that come from outside the program."""

    def __init__(self, ask, chance, pid, neighbours, set_quota):
        self._ask = ask
        self._chance = chance
        self._pid = pid
        self._neighbours = neighbours
        self._set_quota = set_quota
        self._usual_seconds = []

    def plant_all(self, plants):
        self._run_usual(_WARM_UP)
        noted = []
        for plant in plants:
            tokens = self._chance.randint(*(_LONG_TOKENS if plant is Plant.LONG_INPUT else _USUAL_TOKENS))
            with self._from_outside(plant):
                asked_ns = time.monotonic_ns()
                seconds = self._ask(plant, tokens)
                noted.append((plant, asked_ns, time.monotonic_ns(), round(seconds * 1e9)))
            self._run_usual(_BETWEEN_PLANTS)
        usual_ns = round(statistics.median(self._usual_seconds) * 1e9)
        return [Planting(*each, usual_ns) for each in noted]

    def _run_usual(self, count):
        for _ in range(count):
            time.sleep(_PAUSE_SECONDS)
            self._usual_seconds.append(self._ask(Plant.NOTHING, self._chance.randint(*_USUAL_TOKENS)))
        time.sleep(_PAUSE_SECONDS)

    def _from_outside(self, plant):
        makers = {Plant.NEIGHBOURS: self._crowded, Plant.LIMIT: self._limited, Plant.STOP: self._stopped}
        return makers.get(plant, contextlib.nullcontext)()

    @contextlib.contextmanager
    def _crowded(self):
        end = time.monotonic() + _CROWDED_SECONDS
        for neighbour in self._neighbours:
            neighbour.spin(max(end - time.monotonic(), 0))
        yield
        time.sleep(max(end - time.monotonic(), 0) + 0.03)  # the last to get a core ends a little late

    @contextlib.contextmanager
    def _limited(self):
        """In each 100 ms, the program may use a third of what an inference takes."""
        self._set_quota(max(round(statistics.median(self._usual_seconds) * 1e6 / 3), _LEAST_QUOTA_US))
        yield
        self._set_quota(_NO_LIMIT_US)

    @contextlib.contextmanager
    def _stopped(self):
        def stop():
            os.kill(self._pid, signal.SIGSTOP)
            time.sleep(_STOPPED_SECONDS)
            os.kill(self._pid, signal.SIGCONT)

        stopper = threading.Timer(statistics.median(self._usual_seconds) / 3, stop)
        stopper.start()
        yield
        stopper.join()
