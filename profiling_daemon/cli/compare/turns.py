"""Runs the two commands in pairs, and stops once the answer is clear."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

from profiling_daemon.address import Address
from profiling_daemon.analysis.comparison import Criteria, Run, compare, read_run
from profiling_daemon.analysis.model import Selection
from profiling_daemon.analysis.report import Document
from profiling_daemon.analysis.runs.judging import FEWEST_RUNS, is_look
from profiling_daemon.cli import loop
from profiling_daemon.cli.compare.failures import fail_for_no_inference, fail_for_status
from profiling_daemon.cli.compare.folder import SIDES, RunFolder
from profiling_daemon.cli.compare.progress import showing_pairs
from profiling_daemon.cli.compare.recording import Runner, held_daemon
from profiling_daemon.cli.diff import Output, present
from profiling_daemon.cli.inheritance import Inheritance
from profiling_daemon.cli.program import STOPPING
from profiling_daemon.cli.run import die_of_interrupt, prepare_to_start
from profiling_daemon.cli.text import say


@dataclass(frozen=True, slots=True)
class Request:
    """What the user asked `compare` to do."""

    old: str
    new: str
    most_pairs: int
    criteria: Criteria
    selection: Selection
    folder: Path | None
    force: bool
    adapters: bool
    saves_command: bool
    address: Address | None
    tls: Path | None


def compare_commands(request: Request, output: Output) -> int:
    """Shows the comparison, and returns the exit status that `diff` would give."""
    inheritance = prepare_to_start(request.adapters)
    stop_signals = [number for number in STOPPING if number not in inheritance.ignored]
    try:
        with RunFolder(request.folder, request.force) as folder:
            output.check()  # only now, since the page may go in that folder
            result = loop.run(_Turns(request, folder).take(inheritance), stop_signals)
    except KeyboardInterrupt:
        die_of_interrupt()
    return present(result, output)


class _Turns:
    """The runs so far, each reduced to its figures."""

    def __init__(self, request: Request, folder: RunFolder) -> None:
        self._request = request
        self._folder = folder
        self._commands = {"old": request.old, "new": request.new}
        self._runs: dict[str, list[Run]] = {side: [] for side in SIDES}
        self._warnings: set[str] = set()

    async def take(self, inheritance: Inheritance) -> Document:
        request = self._request
        async with held_daemon(request.address, request.tls) as (address, variables):
            runner = Runner(address, request.tls, inheritance, variables, request.saves_command)
            with showing_pairs(request.most_pairs) as show:
                for pair in range(1, request.most_pairs + 1):
                    show(pair - 1)
                    await self._run_pair(runner, pair)
                    if pair < request.most_pairs and self._can_stop(pair):
                        break
        return self._compare()

    async def _run_pair(self, runner: Runner, pair: int) -> None:
        """The order is random, so that what the first run does to the second favours no side."""
        for side in random.sample(SIDES, len(SIDES)):
            who = f"run {pair} of the {side} command"
            capture = self._folder.next_capture(side)
            outcome = await runner.record(self._commands[side], capture)
            if outcome.returncode != 0:
                fail_for_status(who, outcome, capture)
            self._warnings.update(f"the {side} command {each}" for each in outcome.warnings)
            run = read_run(capture, self._request.selection)
            if not run.networks:
                fail_for_no_inference(who, outcome, run, self._request.adapters)
            self._runs[side].append(replace(run, name=who))
        self._folder.finish_pair()

    def _can_stop(self, pairs: int) -> bool:
        if pairs == FEWEST_RUNS:  # the user may not want to wait for no answer
            obstacle = self._compare()["why_unjudged"]
            if obstacle:
                say(f"warning: so far, {obstacle}")
        return is_look(pairs) and self._compare()["clear"]

    def _compare(self) -> Document:
        request = self._request
        return compare(
            self._runs["old"],
            self._runs["new"],
            request.criteria,
            paired=True,
            warnings=sorted(self._warnings),
            names=(request.old, request.new) if request.saves_command else SIDES,
        )
