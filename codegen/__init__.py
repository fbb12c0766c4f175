"""
The pipeline that writes `sume_client/`. Start at `pipeline.py`.

* `spec` fetches and parses Sume's document, and applies the overlay to it.
* `api` normalizes it into routes and shapes, and decides which routes are paid.
* `names` gives them their public names, and records those in the names lock.
* `normalized` writes the result as `openapi.normalized.json`, and keeps what upstream dropped.
* `emit` runs openapi-python-client on that file, with our `templates/`.

"Upstream" means Sume's OpenAPI document. "Published" means that the committed client has it.
"""
