"""Runs a small convolutional network in a new process for each request, without importing PyTorch each time.

The import takes ten times as long as a run, and the benchmark needs two thousand runs. So a run is a fork of this
process, which takes on the environment that `compare` gave to the requesting command. Each builds its own model.

    python pytorch_server.py REQUESTS ANSWERS     both are named pipes
    echo CHANNELS INFERENCES $$ > REQUESTS; read status < ANSWERS
"""

import multiprocessing
import os
import sys
from pathlib import Path

import psutil
import torch
from torch import nn

import profiling_daemon.adapters.claims  # loaded once too, though only a run starts the adapters
import profiling_daemon.adapters.pytorch


def run(channels, inferences, requester):
    os.environ.update(psutil.Process(requester).environ())
    profiling_daemon.adapters.start()
    # The work of every layer is in proportion to `channels`.
    model = nn.Sequential(
        nn.Conv2d(32, channels, 3, padding=1),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Conv2d(channels, 32, 3, padding=1),
    ).eval()
    image = torch.rand(1, 32, 48, 48)
    with torch.inference_mode():
        for _ in range(inferences):
            model(image)


def serve(requests, answers):
    torch.set_num_threads(1)
    print("ready", flush=True)
    while True:
        arguments = [int(word) for word in requests.read_text().split()]
        process = multiprocessing.get_context("fork").Process(target=run, args=arguments)
        process.start()
        process.join()
        answers.write_text(f"{process.exitcode}\n")


serve(*map(Path, sys.argv[1:]))
