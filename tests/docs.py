"""The examples in the docs, so that tests run those very words."""

import re

from tests.processes import ROOT


def example(page, language, containing=""):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    [block] = [block for block in blocks if containing in block]
    return block
