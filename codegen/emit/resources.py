"""The tree of resource classes. Each branch from the client is one module."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from codegen.emit.generator import Generator, Scope
from codegen.emit.methods import MethodView
from codegen.names import words
from codegen.names.methods import Method, Path


@dataclass
class ResourceView:
    path: Path
    class_name: str
    children: dict[str, ResourceView] = field(default_factory=dict)
    methods: list[MethodView] = field(default_factory=list)

    @property
    def dotted(self) -> str:
        return ".".join(self.path)

    def walk(self) -> Iterator[ResourceView]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def build_tree(methods: list[Method], generator: Generator) -> dict[str, ResourceView]:
    """Return the resources that are attributes of the client."""
    root = ResourceView((), "")
    taken: set[str] = set()
    hiding_list = {
        path[:depth]
        for path in ((*method.resource, method.name) for method in methods)
        for depth, member in enumerate(path)
        if member == "list"
    }
    for method in methods:
        resource = root
        for name in method.resource:
            if name not in resource.children:
                path = (*resource.path, name)
                # The async twin is `Async` and this name, which `/async/jobs` must not also get.
                stem = words.pascal(" ".join(path))
                stem = f"The{stem}" if stem.startswith("Async") else stem
                class_name = words.claim_class(f"{stem}Resource", taken)
                resource.children[name] = ResourceView(path, class_name)
            resource = resource.children[name]
        scope = Scope(sequence="builtins.list" if resource.path in hiding_list else "list")
        resource.methods.append(MethodView.build(method, generator, scope))
    return root.children
