"""A paid call, from its arguments to its receipt. Start at `purchase.py`."""
