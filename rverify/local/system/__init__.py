"""Processes, signals, locks, files and the clock, as Linux offers them.

This is the lowest layer of `rverify.local`. It reads /proc and sends signals, and knows nothing of queues or GPUs.
Start with `processes`.
"""
