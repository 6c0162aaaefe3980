"""Policy, allocator, queue and simulator. Pure: no clock, environment or I/O."""
