"""A `try` statement with no gap before or after it.

A signal handler can raise at a function's first instruction, before its `try` has begun. That is in
fact one of the few places at which the interpreter runs handlers. An `__exit__` that is hit there
does nothing, and its span stays open. Noticing that afterwards, with a weak reference, makes every
span a third dearer. Widening the `try`, in the function's exception table, costs nothing.
"""

import dis
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# CPython's exception table is described in its `InternalDocs/exception_handling.md`. Each entry is
# four numbers: start, length and handler, all in instructions, and a stack depth. A number is
# written six bits to a byte, highest first.
_INSTRUCTION_SIZE = 2
_STARTS_ENTRY = 0x80
_CONTINUES = 0x40


def catches_everywhere(function: F) -> F:
    """Makes the function's `except` clause apply from its first instruction to its `return`.

    The body must be one `try` statement that ends in `return`, and holds no other `try` or `with`.
    The function also needs a free variable: Python 3.11 blames what a debugger raises on entry on
    the instruction before the first, which only such a function has.
    """
    entries = getattr(dis.Bytecode(function), "exception_entries", None)
    if not entries:  # not CPython
        return function
    handler = entries[0].target
    table = _entry(start=0, end=handler, handler=handler, depth=0)
    for entry in entries:
        if entry.start >= handler:
            table += _entry(entry.start, entry.end, entry.target, entry.depth << 1 | entry.lasti)
    function.__code__ = function.__code__.replace(co_exceptiontable=table)
    return function


def _entry(start: int, end: int, handler: int, depth: int) -> bytes:
    numbers = [offset // _INSTRUCTION_SIZE for offset in (start, end - start, handler)]
    data = bytearray().join(map(_number, [*numbers, depth]))
    data[0] |= _STARTS_ENTRY
    return bytes(data)


def _number(value: int) -> bytes:
    digits = [value % 64]
    while value >= 64:
        value //= 64
        digits.append(value % 64 | _CONTINUES)
    return bytes(reversed(digits))
