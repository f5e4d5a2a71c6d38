"""Byte streams from real Arm NN 20.08, and what an independent decoder found in them."""

import json
from pathlib import Path

RECORDINGS = Path(__file__).parent / "recordings"
EXPECTED = json.loads((RECORDINGS / "expected.json").read_text())


def recording(name):
    return (RECORDINGS / name).read_bytes()
