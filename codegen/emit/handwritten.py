"""
Reads the signatures and docstrings of the hand-written API, for the reference.

It parses the source and imports nothing, so it works while the generated package is broken.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from codegen.errors import CodegenError

OVERRIDES = "sume_client.overrides"

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_SIGNATURE_WIDTH = 96


class Member(NamedTuple):
    """A method or a field."""

    name: str
    #: A method's signature, or a field's type.
    code: str
    doc: str


@dataclass
class Definition:
    """A class, a function, a type alias or a constant."""

    name: str
    #: How to call it. For an alias or a constant, its assignment.
    code: str
    doc: str
    #: Its exported base classes. The members of any other base are listed as its own.
    bases: list[str] = field(default_factory=list)
    fields: list[Member] = field(default_factory=list)
    methods: list[Member] = field(default_factory=list)


class _Module(NamedTuple):
    package: str
    lines: list[str]
    tree: ast.Module

    def comment_above(self, node: ast.stmt) -> str:
        """Return the `#:` comment that documents a field or an alias."""
        above = (line.strip() for line in reversed(self.lines[: node.lineno - 1]))
        comment = list(itertools.takewhile(lambda line: line.startswith("#:"), above))
        return " ".join(line[2:].strip() for line in reversed(comment))


class HandwrittenApi:
    def __init__(self, folder: Path, exported: Container[str]) -> None:
        self._folder = folder
        self._exported = exported
        self._modules: dict[str, _Module] = {}

    def describe(self, module_name: str, name: str, public_name: str = "") -> Definition:
        """Describe `name`, which the module defines or imports."""
        if (found := self._find(self._module(module_name), name)) is None:
            raise CodegenError(f"{module_name} has no `{name}`. Correct codegen/exports.toml.")
        module, node = found
        match node:
            case ast.ClassDef():
                return self._class(module, node, public_name or name)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                return Definition(name, _signature(node, name), _docstring(node))
        code = _type(getattr(node, "value", None))
        return Definition(name, f"{name} = {code}", module.comment_above(node))

    def _class(self, module: _Module, node: ast.ClassDef, name: str) -> Definition:
        bases = [base for base in _base_names(node) if base in self._exported]
        definition = Definition(name, "", _docstring(node), bases)
        fields: dict[str, Member] = {}
        methods: dict[str, Member] = {}
        for source, statement in self._statements(module, node):
            fields |= {each.name: each for each in _fields(source, statement)}
            if not isinstance(statement, _Function) or statement.name in fields:
                continue
            if statement.name == "__init__":
                if "session" in (each.arg for each in statement.args.args):
                    continue  # Only the client creates such an object.
                definition.code = _signature(statement, name).removesuffix(" -> None")
                definition.doc = f"{_docstring(node)}\n\n{_docstring(statement)}".strip()
            else:
                code = _signature(statement, statement.name)
                methods[statement.name] = Member(statement.name, code, _docstring(statement))
        definition.fields = [each for each in fields.values() if not each.name.startswith("_")]
        definition.methods = [each for each in methods.values() if not each.name.startswith("_")]
        return definition

    def _statements(
        self, module: _Module, node: ast.ClassDef
    ) -> Iterator[tuple[_Module, ast.stmt]]:
        """Yield the body of a class, after the bodies of its bases that are not exported."""
        for name in reversed(_base_names(node)):
            found = None if name in self._exported else self._find(module, name)
            if found and isinstance(base := found[1], ast.ClassDef):
                yield from self._statements(found[0], base)
        yield from ((module, statement) for statement in node.body)

    def _find(self, module: _Module, name: str) -> tuple[_Module, ast.stmt] | None:
        # From the end, so that a function is found before its overloads.
        for node in reversed(module.tree.body):
            if _defined_name(node) == name:
                return module, node
            if isinstance(node, ast.ImportFrom) and node.level:
                for alias in node.names:
                    if name == (alias.asname or alias.name):
                        source = resolve_name(
                            "." * node.level + (node.module or ""), module.package
                        )
                        return self._find(self._module(source), alias.name)
        return None

    def _module(self, name: str) -> _Module:
        if name not in self._modules:
            path = self._folder.joinpath(*name.removeprefix(OVERRIDES).split("."))
            package = name if path.is_dir() else name.rpartition(".")[0]
            path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            try:
                source = path.read_text(encoding="utf-8-sig")
                self._modules[name] = _Module(package, source.split("\n"), ast.parse(source))
            except (OSError, SyntaxError, ValueError) as error:
                raise CodegenError(f"Cannot read {name} for the reference: {error}.") from None
        return self._modules[name]


def _defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            return node.name
        case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
            return name
    return None


def _base_names(node: ast.ClassDef) -> list[str]:
    return [ast.unparse(base).partition("[")[0] for base in node.bases]


def _docstring(node: ast.ClassDef | _Function) -> str:
    return ast.get_docstring(node) or ""


def _fields(module: _Module, node: ast.stmt) -> Iterator[Member]:
    """Yield an annotated attribute, a property, or the attributes that `__init__` sets."""
    match node:
        case ast.AnnAssign(target=ast.Name(name) | ast.Attribute(ast.Name("self"), name)):
            yield Member(name, _type(node.annotation), module.comment_above(node))
        case ast.FunctionDef(name="__init__"):
            parameters = {
                each.arg: _type(each.annotation) for each in node.args.args + node.args.kwonlyargs
            }
            for statement in node.body:
                match statement:
                    case ast.AnnAssign(target=ast.Attribute()):
                        yield from _fields(module, statement)
                    case ast.Assign(targets=[ast.Attribute(ast.Name("self"), name)]):
                        annotation = parameters.get(ast.unparse(statement.value), "")
                        yield Member(name, annotation, module.comment_above(statement))
        case ast.FunctionDef():
            if any(ast.unparse(each).endswith("property") for each in node.decorator_list):
                yield Member(node.name, _type(node.returns), _docstring(node))


def _type(annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.Constant):
        return str(annotation.value)  # `None`, or a type in quotes
    return ast.unparse(annotation) if annotation else ""


def _signature(node: _Function, name: str) -> str:
    """Write a signature without `self`, with one parameter on each line if it is long."""

    def parameter(arg: ast.arg, default: ast.expr | None = None) -> str:
        annotation = f": {_type(arg.annotation)}" if arg.annotation else ""
        return arg.arg + annotation + (f" = {ast.unparse(default)}" if default else "")

    args = node.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    parts = list(map(parameter, positional, defaults))
    if args.posonlyargs:
        parts.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        parts.append("*" + (parameter(args.vararg) if args.vararg else ""))
    parts += map(parameter, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        parts.append(f"**{parameter(args.kwarg)}")
    if parts[:1] in (["self"], ["cls"]):
        parts = parts[2:] if parts[1:2] == ["/"] else parts[1:]

    start = f"{'async ' if isinstance(node, ast.AsyncFunctionDef) else ''}{name}("
    end = f") -> {_type(node.returns)}"
    if len(line := start + ", ".join(parts) + end) <= _SIGNATURE_WIDTH:
        return line
    return "\n".join([start, *(f"    {part}," for part in parts), end])
