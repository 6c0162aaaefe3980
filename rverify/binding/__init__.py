"""From GPUs and NICs to the environment that selects them, and back."""
