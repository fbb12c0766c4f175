"""A paid call, from its arguments to its receipt. Start at `submit.py`."""
