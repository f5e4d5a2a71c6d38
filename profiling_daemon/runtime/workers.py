"""What the library needs to know of `multiprocessing`, which it never imports itself.

Leaving a `with Pool()` block kills the workers, as soon as the last result is in. A worker is sure
to be alive, and done with a task, only just before it hands over the result. It takes its queue's
lock then, so that is where the library steps in. If a later Python lays its workers out otherwise,
the report says what may be missing.
"""

import sys
from collections.abc import Callable
from typing import Any


def is_starting_child() -> bool:
    """Whether this is a spawned child or a fork server that is still importing `__main__`."""
    return getattr(_current_process(), "_inheriting", False)


def is_pool_worker() -> bool:
    process = _current_process()
    return process is not None and "PoolWorker" in process.name


def call_between_tasks(action: Callable[[], None]) -> None:
    """Has a pool's worker call `action` before it sends a result, and before it awaits a task."""
    if not is_pool_worker():
        return
    # A worker's first two arguments are the queue that it reads and the queue that it writes.
    queues = getattr(_current_process(), "_args", ())
    for queue, name in zip(queues, ("_rlock", "_wlock"), strict=False):
        lock = getattr(queue, name, None)
        if lock is not None and not isinstance(lock, _LockWithAction):
            setattr(queue, name, _LockWithAction(lock, action))


def call_at_exit(owner: object, action: Callable[[], None]) -> None:
    """Has children of `multiprocessing` call `action` when they exit, while `owner` lives.

    They do not run `atexit`, and they forget their finalizers when they start.
    """
    util = sys.modules.get("multiprocessing.util")
    if util:
        util.Finalize(None, action, exitpriority=0)
        util.register_after_fork(owner, lambda _: util.Finalize(None, action, exitpriority=0))


def _current_process() -> Any:
    module = sys.modules.get("multiprocessing.process")
    return module.current_process() if module else None


class _LockWithAction:
    """Runs an action before a lock is taken, so that the action holds up no other worker."""

    def __init__(self, lock: Any, action: Callable[[], None]) -> None:
        self._lock = lock
        self._action = action

    def __enter__(self) -> Any:
        self._action()
        return self._lock.__enter__()

    def __exit__(self, *details: object) -> Any:
        return self._lock.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)
