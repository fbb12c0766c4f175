"""Turns a document, however it is written, into routes and shapes in one normal form."""
