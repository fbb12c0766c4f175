"""
The pipeline that writes `sume_client/`. Start at `pipeline.py`.

* `document` fetches and parses Sume's document, and `overlay` corrects it.
* `reader` and `schemas` rewrite it in the normal form that `layout` and `shapes` describe.
* `routes` decides what is paid and what has pages.
* `names` adds the public names, and records them in the names lock.
* `normalized` writes the result as `openapi.normalized.json`, and keeps what upstream dropped.
* `emit` runs openapi-python-client on that file, with our `templates/`.

"Upstream" means Sume's OpenAPI document. "Published" means that the committed client has it.
"""
