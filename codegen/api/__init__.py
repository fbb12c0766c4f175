"""From a document, however it is written, to routes and shapes in one normal form."""
