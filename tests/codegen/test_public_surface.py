"""What a user sees of the package: its exported names, their modules, types and docstrings."""

import ast
import importlib
import inspect
import re
import typing

import pytest

import sume_client
from codegen.emit.reference import HandwrittenApi
from codegen.pipeline import Tree

MODULES = [*Tree().exports(), "sume_client.models"]
CLIENT_BASES = {"client.sync": ["SyncClient"], "client.aio": ["AsyncClient"]}


def exports():
    """Yield the module, name and value of everything that is public."""
    for module in map(importlib.import_module, MODULES):
        yield from ((module.__name__, name, getattr(module, name)) for name in module.__all__)


def is_class(value):
    return isinstance(value, type) and typing.get_origin(value) is None


def resources(owner):
    """Yield a client, and every group of methods under it."""
    yield owner
    for name in dir(type(owner)):
        if not name.startswith("_") and hasattr(getattr(type(owner), name), "attrname"):
            yield from resources(getattr(owner, name))


def hand_written_types():
    """Return the names of the classes and type aliases that `overrides/` defines."""
    names = set()
    for path in (Tree().root / "overrides").rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            match node:
                case ast.Assign(value=ast.Call(ast.Name("TypeVar"))):
                    pass
                case (
                    ast.ClassDef(name)
                    | ast.AnnAssign(ast.Name(name))
                    | ast.Assign([ast.Name(name)])
                ) if not name.isupper():
                    names.add(name)
    return {name for name in names if name.lstrip("_")[0].isupper()}


def public_signatures(overrides, exported):
    """Yield the name and the source of each public signature, field type and alias."""
    source = HandwrittenApi(overrides, exported)
    for modules in (*Tree().exports().values(), CLIENT_BASES):
        for module, names in modules.items():
            for each in (source.describe(f"{module}.{name}", name) for name in names):
                yield each.name, each.code.replace(each.name, "", 1)
                for member in (*each.fields, *each.methods):
                    yield f"{each.name}.{member.name}", member.code
    for resource in list(resources(sume_client.Sume(api_key="sume_live_x")))[1:]:
        for name, method in inspect.getmembers(resource, inspect.ismethod):
            if not name.startswith("_"):
                yield method.__qualname__, " ".join(method.__annotations__.values())


def test_every_type_in_a_public_signature_is_exported(staged_overrides):
    """A user can write the type of anything that they pass in or get back."""
    exported = {name for _, name, _ in exports()}
    hidden, found = hand_written_types() - exported, {}
    for place, code in public_signatures(staged_overrides, exported):
        # A name after a dot belongs to another library, as in `httpx.Request`.
        for name in hidden.intersection(re.findall(r"(?<![\w.'])\w+", code)):
            found.setdefault(name, place)
    assert found == {}


def test_every_class_and_function_shows_a_public_module():
    """Tracebacks, `repr` and `help` give a module from which the name can be imported."""
    wrong = [
        f"{value.__module__}.{name}"
        for _, name, value in exports()
        if (is_class(value) or inspect.isfunction(value))
        and not (
            value.__module__ in MODULES
            and getattr(importlib.import_module(value.__module__), value.__name__, None) is value
        )
    ]
    assert wrong == []


@pytest.mark.parametrize("module", MODULES)
def test_the_type_hints_of_every_class_resolve(module):
    """Libraries such as pydantic and FastAPI call `get_type_hints` on the classes they get."""
    classes = [value for owner, _, value in exports() if owner == module and is_class(value)]
    # A subclass of LangChain's middleware inherits a hint that LangChain itself cannot resolve.
    classes = [cls for cls in classes if cls.__name__ != "SumeMiddleware"]
    assert classes
    for cls in classes:
        assert typing.get_type_hints(cls).keys() >= inspect.get_annotations(cls).keys()


def test_async_methods_have_the_docstrings_of_the_sync_ones():
    """`help` says the same for both clients, their groups, receipts and ledgers."""
    clients = (cls(api_key="sume_live_x") for cls in (sume_client.Sume, sume_client.AsyncSume))
    pairs = [(type(a), type(b)) for a, b in zip(*map(resources, clients), strict=True)]
    classes = {name: value for _, name, value in exports() if is_class(value)}
    pairs += [(cls, classes[f"Async{n}"]) for n, cls in classes.items() if f"Async{n}" in classes]
    different = {
        f"{async_class.__name__}.{name}"
        for sync_class, async_class in pairs
        for name in dir(async_class)
        if not name.startswith("_")
        and getattr(async_class, name).__doc__
        != getattr(sync_class, "close" if name == "aclose" else name).__doc__
    }
    assert different == set()
