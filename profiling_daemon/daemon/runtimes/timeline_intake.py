"""Takes what the daemon must know from a runtime's timeline, while decoding almost none of it.

Timeline packets are relayed as they came. On the way the daemon needs three things from them:

- the names of networks and layers, for clients that come later and for the next daemon;
- a timestamp now and then, to learn which clock the runtime uses;
- warning of Arm NN's asynchronous `Execute`.

Packets that may hold names go to the journal at once. They are decoded later, one in each turn of
the loop, so that reading never waits for it.
"""

import asyncio
import time
from collections.abc import Callable

from profiling_daemon.daemon.lookout import lookout
from profiling_daemon.daemon.runtimes import asynchronous
from profiling_daemon.daemon.runtimes.driver import Driver
from profiling_daemon.daemon.runtimes.events import Signal
from profiling_daemon.daemon.runtimes.notes import Notes
from profiling_daemon.daemon.runtimes.shares import Account
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.errors import ProfilingError
from protocol.framing import TimelineRun
from protocol.packets import ByteOrder

_CLOCK_CHECK_SECONDS = 0.1


class TimelineIntake:
    """Looks at one runtime's timeline packets.

    `claim_memory` raises `ProfilingError` if the runtime costs too much. Such an error goes to
    `hold` if it comes up between reads.
    """

    def __init__(
        self,
        source: TimelineSource,
        driver: Driver,
        notes: Notes,
        account: Account,
        *,
        largest_structure: int,
        claim_memory: Callable[[], None],
        hold: Callable[[Exception], None],
    ) -> None:
        self._source = source
        self._driver = driver
        self._lifecycle = driver.lifecycle
        self._notes = notes
        self._account = account
        self._largest_structure = largest_structure
        self._claim_memory = claim_memory
        self._hold = hold
        self._order: ByteOrder = ">" if source.info.big_endian else "<"
        self._clock_checked_at = 0.0
        self._next_decoding: asyncio.Handle | None = None

    def is_urgent(self, data: bytes) -> bool:
        """Whether bytes that have not been framed must be looked at without delay.

        Names must reach the journal before a kill can lose them, and `Execute` must be caught
        before it aborts the program.
        """
        if self._source.declares_layer(data):
            return True
        if not self._lifecycle.producer.is_armnn:
            return False
        directory = self._source.directory
        thread_id_size = directory.thread_id_size if directory else None
        return asynchronous.may_hold_empty_inference(data, self._order, thread_id_size)

    def resume(self, structure: list[bytes]) -> None:
        """Takes the packets with names that an earlier daemon saved."""
        for packet in structure:
            self._source.remember(packet)
        self._decode_soon()
        self._source.started = bool(structure)
        self._source.clock.expects_backlog = True

    def take(self, run: TimelineRun) -> None:
        """Looks at new packets. Raises `ProfilingError` if their names pass a limit."""
        self._source.started = True
        if self._lifecycle.heeds_messages:
            self._driver.tell(Signal.MESSAGES)
        self._check_for_execute(run)
        self._check_room_for_names(run)
        self._check_clock(run)
        self._keep_names(run)

    def close(self) -> None:
        if self._next_decoding:
            self._next_decoding.cancel()

    def _check_for_execute(self, run: TimelineRun) -> None:
        is_at_risk = self._lifecycle.producer.is_armnn and not self._lifecycle.forbidden
        if is_at_risk and asynchronous.holds_empty_inference(run, self._order):
            self._driver.tell(Signal.ASYNCHRONOUS_EXECUTE)

    def _check_room_for_names(self, run: TimelineRun) -> None:
        """Stops a user who is past their share now, since names count only once decoded."""
        if not self._account.is_out_of_memory:
            return
        if self._source.expects_structure or self._source.declares(run.data):
            self._account.check_memory()

    def _check_clock(self, run: TimelineRun) -> None:
        now = time.monotonic()
        if now - self._clock_checked_at > _CLOCK_CHECK_SECONDS and self._source.check_clock(run):
            self._clock_checked_at = now

    def _keep_names(self, run: TimelineRun) -> None:
        packets = self._source.sift(run)
        if not packets:
            return
        self._notes.append(packets)
        while self._source.undigested_bytes > self._largest_structure // 4:
            self._source.digest()
        self._check_limits()
        self._decode_soon()

    def _decode_soon(self) -> None:
        if self._next_decoding is None:
            self._next_decoding = asyncio.get_running_loop().call_later(0, self._decode_one)

    def _decode_one(self) -> None:
        self._next_decoding = None
        lookout.watch()
        if self._source.undigested_bytes:
            self._source.digest()
            self._decode_soon()
        try:
            self._check_limits()
        except ProfilingError as error:
            self._hold(error)

    def _check_limits(self) -> None:
        if self._source.structure.size > self._largest_structure:
            raise ProfilingError(
                "its structure is larger than limits.structure_per_runtime "
                f"({self._largest_structure} bytes)"
            )
        self._claim_memory()
