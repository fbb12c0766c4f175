"""The members of `Sume` and `AsyncSume` that are not generated."""
