"""
The pipeline that writes `sume_client/`. Start at `pipeline.py`.

* `spec` fetches and reads a document, and lays the overlay on it.
* `api` normalizes it into routes and shapes, and decides what is paid.
* `names` gives them their public names, and keeps those in the lock.
* `emit` types them with openapi-python-client, and renders `templates/`.
"""
