"""The engine: which job goes next."""
