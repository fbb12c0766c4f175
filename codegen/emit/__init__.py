"""Writes the package and its reference from the normalized document."""
