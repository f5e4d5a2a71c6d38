"""Runs the comparisons, and counts the wrong answers. `COMPARISONS=8` makes fewer, for a quick look."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass

from benchmarks.gate.neighbour import coming_and_going
from benchmarks.harness import Row
from tests.processes import CLI, ROOT, Daemon
from tests.waiting import TIMEOUT, wait_until

EQUAL = int(os.environ.get("COMPARISONS", 40))
WITH_MORE_WORK = min(EQUAL, 10)
MOST_PAIRS = 20
INFERENCES = 15  # in a run, of which 3 are warm-up
REGRESSION = 3  # the exit status
# Whether malloc gives tensors back to the kernel depends on the heap's layout. Faulting them in again adds a half
# to an inference, so that the side with more work can really be the faster one.
KEEP_FREED_MEMORY = (f"MALLOC_MMAP_THRESHOLD_={32 << 20}", f"MALLOC_TRIM_THRESHOLD_={1 << 30}")


@dataclass
class Program:
    name: str
    usual: str
    more_work: str  # 30% more


@dataclass
class Answer:
    fails: bool
    is_inconclusive: bool
    sees_change: bool  # the interval of the inferences excludes zero, whatever the threshold
    pairs: int


def armnn(bench):
    """The work grows with the image's area, and 32² is 1.306 times 28².

    Arm NN sleeps for up to a second as it exits. So the command ends when the program prints its last line.
    """

    def command(size):
        options = f"--timeline 1 --pause-us 0 --inferences {INFERENCES} --size {size}"
        return f"setsid --fork {shlex.quote(str(bench.classifier))} {options} | read done"

    return Program("Arm NN", command(28), command(32))


def pytorch(processes, namespace):
    pipes = ("requests", "answers")
    for pipe in pipes:
        os.mkfifo(pipe)
    script = ROOT / "benchmarks/gate/pytorch_server.py"
    server = processes.start(namespace.command("env", *KEEP_FREED_MEMORY, sys.executable, script, *pipes))
    wait_until(server.out)

    def command(channels):
        return f"echo {channels} {INFERENCES} $$ > requests; read status < answers; exit $status"

    return Program("PyTorch", command(160), command(208))


def gate(bench):
    with bench.scene() as (processes, namespace):
        Daemon(processes, namespace=namespace).start()
        programs = [armnn(bench), pytorch(processes, namespace)]
        with coming_and_going(processes):
            for program in programs:
                equal = trials(namespace, f"{program.name}, equal", program.usual, program.usual, EQUAL)
                more = trials(namespace, f"{program.name}, more work", program.usual, program.more_work, WITH_MORE_WORK)
                yield from rows(program.name, equal, more)


def trials(namespace, title, old, new, count):
    answers = []
    for _ in range(count):
        answers.append(compare(namespace, old, new))
        # On stderr, since stdout is one table of all groups.
        print(f"{title}: {tally(answers, 'fails')} failed the gate. The last: {answers[-1]}", file=sys.stderr)
    return answers


def compare(namespace, old, new):
    command = namespace.command(*CLI, "compare", old, new, "--fail-over", "10%", "--runs", MOST_PAIRS, "--json")
    result = subprocess.run(command, capture_output=True, text=True, timeout=10 * TIMEOUT)
    assert result.returncode in (0, REGRESSION), result.stderr
    document = json.loads(result.stdout)
    [network] = document["networks"]
    return Answer(
        fails=result.returncode == REGRESSION,
        is_inconclusive=document["verdict"] == "inconclusive",
        sees_change=network["inferences"]["status"] != "same",
        pairs=document["old"]["runs"],
    )


def tally(answers, field):
    return f"{sum(getattr(answer, field) for answer in answers)} of {len(answers)}"


def rows(name, equal, more_work):
    alarms = sum(answer.fails for answer in equal)
    caught = sum(answer.fails for answer in more_work)
    yield Row(
        f"{name}: false alarms, in {mean_pairs(equal)}",
        tally(equal, "fails"),
        target="≤ 1 in 40",
        met=40 * alarms <= len(equal),
    )
    yield Row(f"{name}: equal commands called slower or faster, by any amount", tally(equal, "sees_change"))
    yield Row(f"{name}: equal commands that passed as inconclusive", tally(equal, "is_inconclusive"))
    yield Row(
        f"{name}: 30% more work caught, in {mean_pairs(more_work)}",
        tally(more_work, "fails"),
        target="≥ 9 in 10",
        met=10 * caught >= 9 * len(more_work),
    )


def mean_pairs(answers):
    return f"{sum(answer.pairs for answer in answers) / len(answers):.1f} pairs on average"
