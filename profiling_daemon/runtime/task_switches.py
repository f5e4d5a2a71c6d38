"""Tells whether a thread has gone from one task to another, at the price of one attribute read.

asyncio, uvloop and trio enter a `contextvars.Context` for each step of a task, and greenlet swaps
the context at each switch. CPython counts those changes for each thread, in the field
`context_ver` of its `PyThreadState`. No function gives the count, and its place differs between
versions. So we change the context a few times, and see which word of the state follows. We only
ever read it.

The alternatives change the program: a callback on the event loop makes it poll once more for each
inference, and a greenlet tracer runs at every switch.
"""

import contextvars
import ctypes
import functools

_STATE_SIZE = 256  # bytes that are searched; in Python 3.11 the count is at 232
_WORD_SIZE = ctypes.sizeof(ctypes.c_uint32)
_ROUNDS = 11

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))


def switch_count() -> ctypes.c_uint32 | None:
    """A view whose `value` changes when this thread switches tasks, if Python has such a count.

    Read it only in this thread, since the memory goes with the thread.
    """
    offset = _find_offset()
    return None if offset is None else ctypes.c_uint32.from_address(_thread_state() + offset)


@functools.cache
def _find_offset() -> int | None:
    state = _thread_state()
    for offset in range(0, _STATE_SIZE, _WORD_SIZE):
        word = ctypes.c_uint32.from_address(state + offset)
        if all(_follows_context(word) for _ in range(_ROUNDS)):
            return offset
    return None


def _follows_context(word: ctypes.c_uint32) -> bool:
    before = word.value
    contextvars.Context().run(int)
    return word.value == before + 2  # once for entering, and once for leaving
