"""Chooses public names from the HTTP method, path and position, and records them in the lock."""
