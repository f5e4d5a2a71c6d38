"""Every wait in the tests is for a condition, and gives up after the same time."""

import asyncio
import time

TIMEOUT = 30


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


async def eventually(condition):
    """`condition` may be a coroutine function."""
    async with asyncio.timeout(TIMEOUT):
        while True:
            result = condition()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.01)
