"""Errors, files and text: what every other layer needs."""
