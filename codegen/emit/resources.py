"""The tree of resource classes. A group is a top-level resource with everything under it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from codegen.emit.annotations import Spelling
from codegen.emit.methods import MethodView
from codegen.names import words


@dataclass
class ResourceView:
    dotted: str
    class_name: str
    #: The package that defines the class.
    package: str
    children: dict[str, ResourceView] = field(default_factory=dict)
    methods: list[MethodView] = field(default_factory=list)

    @property
    def spelling(self) -> Spelling:
        """A member called `list` hides the built-in type from the annotations in its class."""
        members = {*self.children, *(method.name for method in self.methods)}
        return Spelling(sequence="builtins.list" if "list" in members else "list")

    def walk(self) -> Iterator[ResourceView]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def build_groups(methods: list[MethodView]) -> dict[str, ResourceView]:
    """Return the resources that are attributes of the client."""
    root = ResourceView("", "", "")
    taken: set[str] = set()
    for method in methods:
        resource = root
        for name in method.dotted.split(".")[:-1]:
            if name not in resource.children:
                dotted = f"{resource.dotted}.{name}".lstrip(".")
                # Async classes get the prefix `Async`, so the class for `/async/jobs` would collide
                # with the async class for `/jobs`.
                stem = words.pascal(dotted)
                stem = f"The{stem}" if stem.startswith("Async") else stem
                class_name = words.claim_class(f"{stem}Resource", taken)
                resource.children[name] = ResourceView(dotted, class_name, method.package)
            resource = resource.children[name]
        resource.methods.append(method)
    return root.children


def shortcuts(groups: dict[str, ResourceView]) -> dict[str, ResourceView]:
    """Return the resources under `sume.sume` that the client also has, such as `sume.remix`."""
    nested = groups[words.SHORTCUT_GROUP].children if words.SHORTCUT_GROUP in groups else {}
    taken = words.CLIENT_MEMBERS.union(groups)
    return {name: resource for name, resource in nested.items() if name not in taken}
