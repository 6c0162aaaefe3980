"""Every figure in docs/benchmarks.md. Each speed goal is a ratio to a peer that is measured in the same run."""
