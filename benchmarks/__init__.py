"""Each figure in `docs/performance.md`, measured beside its baseline."""
