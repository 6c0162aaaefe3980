"""A job list played through the engine in simulated time."""
