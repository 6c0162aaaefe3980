"""The nested-allocation harness and its pytest plugin."""
