"""Adapters for resource managers, and the files that those managers load."""
