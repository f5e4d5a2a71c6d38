"""What can go wrong in a conversation. Any other exception from this package is a bug."""


class ProtocolError(Exception):
    """The base of the errors below."""


class PeerError(ProtocolError):
    """The other side sent something that breaks the protocol or a limit."""


class UnsupportedError(PeerError):
    """The other side speaks a dialect that we would misread."""


class SequenceNumbersError(UnsupportedError):
    """A timeline packet has a sequence number. The packets before it were read correctly."""


class CallerError(ProtocolError):
    """Our own side tried to send something that does not fit the format or the state."""
