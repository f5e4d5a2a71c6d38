"""pyarmnn. Arm NN speaks PIPE itself, so this only turns its profiling on.

It does so only under `run`, which has made sure of a daemon and a keeper. Arm NN connects once, to
whoever listens on its socket, and aborts if that peer hangs up. A service under `exec` would be
exposed to that for its whole life, and to the risks of a timeline whenever someone opened `top`.
"""

import os
from types import ModuleType
from typing import Any

from profiling_daemon.adapters.base import Adapter, Function
from profiling_daemon.address import RUN_VARIABLE

_LEFT_OFF = (
    "Arm NN is not being profiled: only `run` turns its profiling on. "
    "Set m_ProfilingOptions.m_EnableProfiling in the program to accept its risks."
)
_NAMES_A_FILE = (
    "Arm NN is not being profiled: its options name a capture file, which profiling would write."
)


class PyArmnnAdapter(Adapter):
    """Sets `m_EnableProfiling` while an `IRuntime` is made."""

    framework = "pyarmnn"
    connects = False  # Arm NN makes a connection of its own

    def install(self, module: ModuleType) -> None:
        self._options_class = module.CreationOptions
        self.replace(module.IRuntime, "__init__", self._with_profiling)

    def _with_profiling(self, original: Function) -> Function:
        def create(runtime: Any, *args: Any, **kwargs: Any) -> None:
            profiling = None
            if self.on:
                with self.guard():
                    profiling = self._turn_on(args[0] if args else kwargs.get("options"))
            try:
                original(runtime, *args, **kwargs)
            finally:
                if profiling is not None:  # Arm NN has made its copy, and these are the program's
                    profiling.m_EnableProfiling = False

        return create

    def _turn_on(self, options: Any) -> Any:
        """Returns the profiling options, if it has changed them."""
        if not isinstance(options, self._options_class):
            return None
        profiling = options.m_ProfilingOptions
        if profiling.m_EnableProfiling:
            return None
        if (
            profiling.m_FileOnly
            or profiling.m_OutgoingCaptureFile
            or profiling.m_IncomingCaptureFile
        ):
            self.runtime.note("Arm NN", _NAMES_A_FILE)
            return None
        if not os.environ.get(RUN_VARIABLE):
            self.runtime.note("Arm NN", _LEFT_OFF)
            return None
        profiling.m_EnableProfiling = True
        return profiling
