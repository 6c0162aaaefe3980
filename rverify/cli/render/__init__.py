"""Text, SVG and metrics for people and their tools."""
