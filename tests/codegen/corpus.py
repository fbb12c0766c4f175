"""
Stand-ins for Sume's real document: a large public one, merged with our routes in disguise.

Nobody here has seen the real one's names or layout, so the disguise changes all of them.
"""

import gzip
import itertools
import json

from codegen.document import METHODS, PLACEHOLDER, lookup
from tests.codegen.documents import merge, sume_routes
from tests.codegen.projects import ROOT, Project

NAMES = ("adyen", "dokploy", "vercel")
SHARED = ROOT.parent / "shared" / "data"


def public(name, shared_data=SHARED):
    return json.loads(gzip.decompress((shared_data / "openapi" / f"{name}.json.gz").read_bytes()))


def merged(name, shared_data=SHARED):
    return merge(public(name, shared_data), disguise(sume_routes()))


def generate_large_client(folder, shared_data=SHARED):
    """Put a client of over 560 paths in `folder`, which then goes first on `sys.path`."""
    project = Project(folder)
    project.regenerate(merged("dokploy", shared_data))
    return project.root


def disguise(document):
    return _Disguise(document).document


class _Disguise:
    def __init__(self, original):
        self._original = original
        self._numbers = itertools.count()
        self._schemas = {}
        paths = {
            self._placeholders(path): {
                method: self._operation(each) for method, each in item.items() if method in METHODS
            }
            for path, item in reversed(original["paths"].items())
        }
        info = {"title": "Sume Developer API", "version": "1.0.0"}
        components = {"schemas": self._schemas}
        self.document = {"openapi": "3.0.3", "info": info, "paths": paths, "components": components}

    def _placeholders(self, path):
        return PLACEHOLDER.sub(r"{the_\1Param}", path)

    def _operation(self, operation):
        operation = self._invert(operation, ())
        parameters = [
            {**each, "name": f"the_{each['name']}Param"} if each["in"] == "path" else each
            for each in operation.get("parameters", [])
            if each["name"].lower() != "idempotency-key"
        ]
        parameters.append({"name": "trace", "in": "query", "schema": {"type": "boolean"}})
        # The same operationId and title everywhere, which the stock generator cannot survive.
        return {**operation, "operationId": "getJob", "tags": ["Misc"], "parameters": parameters}

    def _invert(self, node, above, *, hoist=True):
        """Write out what was a `$ref`, and make a `$ref` of each object that was written out."""
        if isinstance(node, list):
            return [self._invert(each, above) for each in node]
        if not isinstance(node, dict):
            return node
        if isinstance(reference := node.get("$ref"), str):
            if reference in above:
                return {}
            return self._invert(lookup(self._original, reference), (*above, reference), hoist=False)
        node = {key: self._invert(value, above) for key, value in node.items()}
        if node.get("type") != "object" or "properties" not in node:
            return node
        extra = {"x_extra": {"type": "string", "default": "never sent"}}
        fields = dict(reversed((node["properties"] | extra).items()))
        node = {**node, "title": "Response", "properties": fields}
        if not hoist:
            return node
        name = f"def-{next(self._numbers)}"
        self._schemas[name] = node
        return {"$ref": f"#/components/schemas/{name}"}
