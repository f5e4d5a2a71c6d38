"""Skipping without a framework, and reading what adapters add to a report."""

import importlib.util

from tests.processes import require
from tests.reports import networks


def require_framework(*modules):
    """Skips the test unless these are installed. It imports none of them."""
    for module in modules:
        require(importlib.util.find_spec(module), f"{module} is not installed: pip install -e '.[frameworks]'")


def networks_by_name(report):
    return {network["name"]: network for network in networks(report)}


def counted(report):
    """The total of each network's counter of inferences."""
    counters = [counter for counter in report["counters"] if counter["category"].endswith("_network_inferences")]
    return {counter["name"]: counter["total"] for counter in counters}


def runtime_notes(report):
    """The texts that runtimes gave to `Runtime.note`, without the report's own notes."""
    prefixes = tuple(f"{runtime['name']}: " for runtime in report["runtimes"])
    return [note.partition(": ")[2] for note in report["notes"] if note.startswith(prefixes)]
