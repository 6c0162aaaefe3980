"""Checks of an allocation, which return findings."""
