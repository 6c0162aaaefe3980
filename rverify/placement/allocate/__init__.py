"""Which cores and GPUs a request gets now, or why it gets none."""
