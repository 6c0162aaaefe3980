"""What makes Flux load the plugins."""
