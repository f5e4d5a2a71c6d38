"""The program that `demo` profiles: a camera pipeline around a small network in NumPy.

Its arguments are the daemon's address for runtimes, the seconds to run for, and the number of the
frame that gets a spike. It runs on until that frame, however short the time.
"""

import gc
import itertools
import sys
import threading
import time

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from profiling_daemon import CpuTimer, Runtime

_FRAME_SECONDS = 1 / 30
_LIVE_OBJECTS = 1_000_000  # as a large framework leaves; each full collection visits them all


def collect_in_another_thread() -> None:
    housekeeper = threading.Thread(target=gc.collect)
    housekeeper.start()
    housekeeper.join()


def process_frames(runtime: Runtime, seconds: float, planted_frame: int) -> None:
    random = np.random.default_rng(0)
    filters = random.normal(size=(3, 3, 3, 16))
    weights = random.normal(size=(59 * 79 * 16, 10))
    frames = runtime.counter("camera", "Frames", units="frames")
    brightness = runtime.gauge("camera", "Brightness", multiplier=0.001)

    def classify(image: NDArray[np.float64]) -> int:
        with runtime.span("conv"):
            windows = sliding_window_view(image, (3, 3), axis=(0, 1))
            features = np.tensordot(windows, filters, axes=3)
        with runtime.span("relu"):
            features = np.maximum(features, 0)
        with runtime.span("pool"):
            features = features.reshape(59, 2, 79, 2, 16).max(axis=(1, 3))
        with runtime.span("dense"):
            return int((features.ravel() @ weights).argmax())

    deadline = time.monotonic() + seconds
    for number in itertools.count():
        if number > planted_frame and time.monotonic() > deadline:
            return
        with runtime.span("detect", [CpuTimer()], frame=number):
            with runtime.span("capture"):
                frame = random.integers(256, size=(480, 640, 3), dtype=np.uint8)
            with runtime.span("resize"):
                image = frame[::4, ::4] / 255
                if number == planted_frame:
                    collect_in_another_thread()
            with runtime.span("model"):
                classify(image)
        frames.add()
        brightness.set(round(1000 * image.mean()))
        time.sleep(-time.monotonic() % _FRAME_SECONDS)  # until the next frame is due


if __name__ == "__main__":
    live_objects: list[list[None]] = [[] for _ in range(_LIVE_OBJECTS)]
    with Runtime(sys.argv[1], name="camera", timeline=True) as connected:
        process_frames(connected, float(sys.argv[2]), int(sys.argv[3]))
