"""The daemon: sockets, processes and files around the profiling service."""
