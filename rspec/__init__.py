"""Flux's resource formats: idsets, hostlists, R, jobspecs and constraints."""
