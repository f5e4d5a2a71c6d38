"""The errors that users of the package can expect.

Each message says what happened and, where it can, what to do.
"""


class ProfilingError(Exception):
    """The base of the errors below."""


class DaemonUnavailableError(ProfilingError):
    """The daemon cannot be reached, refused us, or went away."""


class NoDaemonError(DaemonUnavailableError):
    """Nothing listens at the address."""


class HungUpError(DaemonUnavailableError):
    """The other end hung up during the handshake, as a daemon does that is stopping."""


class CaptureError(ProfilingError):
    """A file cannot be read or written as a capture."""


class RefusalError(ProfilingError):
    """A backend context cannot sample what it was asked to. Clients are shown the message."""


class UnknownCounterError(ProfilingError, LookupError):
    """A counter id is not in the id map."""
