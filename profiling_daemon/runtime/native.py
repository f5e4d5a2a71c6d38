"""The interpreter's own threads and polling, whatever the program has patched.

gevent and eventlet replace the functions of `_thread` and `select` with ones that run on the
program's thread. They do so in place, before or after we are imported. So the library works with
copies of those modules that nobody else has.
"""

import importlib.util
import os
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["fork_safe_lock", "select", "thread"]


def _private_copy(name: str) -> ModuleType:
    spec = importlib.util.find_spec(name)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import _thread as thread
    import select
else:
    thread = _private_copy("_thread")
    select = _private_copy("select")


def fork_safe_lock() -> AbstractContextManager[object]:
    """A re-entrant lock that a forked child finds free. It is never collected, so make few."""
    lock = thread.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock
