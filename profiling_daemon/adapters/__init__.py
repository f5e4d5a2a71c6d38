"""Profiles frameworks in a program that knows nothing of us. See `docs/frameworks.md`.

The library loads only when one of these names is used, since `exec` needs just the list of
frameworks.
"""

import contextlib
import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from profiling_daemon.adapters.base import Adapter
    from profiling_daemon.adapters.networks import Network

__all__ = ["Adapter", "Network", "register", "start"]

_MODULES = {"Adapter": ".base", "Network": ".networks"}


def start() -> None:
    """Profiles every framework that is imported, now or later, until the process ends.

    It may be called again, and never raises.
    """
    try:
        from profiling_daemon.adapters.claims import claim_for_life

        claim_for_life()
    except Exception as error:  # with no runtime, there is no client to tell
        with contextlib.suppress(Exception):
            sys.stderr.write(f"profiling-daemon: frameworks are not profiled: {error}\n")


def register(module: str, adapter: "type[Adapter]") -> None:
    """Adds an adapter, which starts once `module` has been imported and the adapters are on."""
    from profiling_daemon.adapters.base import Adapter
    from profiling_daemon.adapters.claims import add

    if not isinstance(module, str):
        raise TypeError(f"expected a module's name, not {module!r}")
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise TypeError(f"expected a subclass of Adapter, not {adapter!r}")
    if not isinstance(getattr(adapter, "framework", None), str):
        raise TypeError(f"{adapter.__name__} must name its framework, in `framework`")
    add(module, adapter)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
