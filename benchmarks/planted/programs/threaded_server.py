"""A server with a thread for each client, and a span for each request. It serves a socket until stdin ends."""

import json
import socketserver
import sys
import threading
import time

from benchmarks.planted.programs.embedder import Embedder
from benchmarks.planted.programs.trouble import Trouble
from profiling_daemon import Runtime


def main(path):
    runtime = Runtime()
    model = Embedder()
    trouble = Trouble()

    def answer(network, plant, tokens):
        with runtime.span(network, tokens=tokens):
            trouble.make(plant, work=lambda: model.embed(tokens))
            model.embed(tokens)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                start = time.monotonic()
                answer(**json.loads(line))
                self.wfile.write(b"%f\n" % (time.monotonic() - start))

    with socketserver.ThreadingUnixStreamServer(path, Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        print("ready", flush=True)
        sys.stdin.read()
        server.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
