"""The commands, and all rendering."""
