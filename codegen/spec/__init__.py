"""Reads an OpenAPI document from a URL or a file, and applies the overlay to it."""
