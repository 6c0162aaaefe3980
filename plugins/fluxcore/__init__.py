"""The Flux plugins."""
