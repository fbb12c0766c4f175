"""Public names: made from method, path and position, and held by the lock."""
