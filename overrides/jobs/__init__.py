"""From a receipt to files on disk."""
