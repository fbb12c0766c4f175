"""`openapi.normalized.json`: the whole published API, and the generator's only input."""
