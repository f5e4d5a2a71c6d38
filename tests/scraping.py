"""`metrics`, and Prometheus's own checker."""

import re
import shutil
import subprocess
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.processes import require
from tests.waiting import TIMEOUT, wait_until


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=TIMEOUT) as response:
        return response.read().decode()


def promtool(*args, **options):
    require(shutil.which("promtool"), "Prometheus is not installed")
    result = subprocess.run(["promtool", *args], capture_output=True, text=True, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


class Exporter:
    def __init__(self, processes, *args):
        self.process = processes.cli("metrics", "--listen", ":0", *args)
        self.place = wait_until(lambda: re.search(r"http://(\S+)/metrics", self.process.err()))[1]

    def text(self):
        return fetch(f"http://{self.place}/metrics")

    def values(self, name, **labels):
        samples = (sample for family in text_string_to_metric_families(self.text()) for sample in family.samples)
        return [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]
