"""A server in one thread, which its requests share, since each awaits a lookup. It runs until stdin ends."""

import asyncio
import json
import sys
import time

from benchmarks.planted.plants import Plant
from benchmarks.planted.programs.embedder import Embedder
from benchmarks.planted.programs.trouble import STALL_SECONDS, Trouble, compute
from profiling_daemon import Runtime

_LOOKUP_SECONDS = 0.001


async def main(path):
    runtime = Runtime()
    model = Embedder()
    trouble = Trouble()

    async def answer(network, plant, tokens):
        with runtime.span(network, tokens=tokens):
            with runtime.span("lookup"):
                if plant == Plant.BUSY_TASK:
                    asyncio.get_running_loop().call_soon(compute)
                await asyncio.sleep(STALL_SECONDS if plant == Plant.SLEEP else _LOOKUP_SECONDS)
            with runtime.span("embed"):
                if plant != Plant.SLEEP:
                    trouble.make(plant, work=lambda: model.embed(tokens))
                model.embed(tokens)

    async def handle(reader, writer):
        async for line in reader:
            start = time.monotonic()
            await answer(**json.loads(line))
            writer.write(b"%f\n" % (time.monotonic() - start))
        writer.close()

    async with await asyncio.start_unix_server(handle, path):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
