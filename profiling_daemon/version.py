"""The package's version. It stands apart, so that using it imports none of the public names."""

__version__ = "0.1.0"
