"""From a URL or a file to a document with the overlay on it."""
