"""The profiling service: it owns backend contexts and is a PIPE target. It knows no sockets."""
