"""Parses JSON or YAML into plain JSON values, with limits on depth and size."""

from __future__ import annotations

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import CollectionNode

from codegen.errors import CodegenError

ModelT = TypeVar("ModelT", bound=BaseModel)

MAX_DEPTH = 128
#: YAML aliases let a few lines stand for billions of values.
MAX_VALUES = 3_000_000


def parse(content: bytes, what: str) -> Any:
    """Detect the format from the content, because suffixes and media types are unreliable."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CodegenError(f"{what} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None
    first = text.lstrip()[:1]
    if not first:
        raise CodegenError(f"{what} is empty.")
    if first == "<":
        raise CodegenError(f"{what} is an HTML or XML page, not JSON or YAML.")
    try:
        value = _json(text, what) if first in "{[" else _yaml(text, what)
        return _plain(value, depth=0)
    except RecursionError:
        raise CodegenError(f"{what} is nested more than {MAX_DEPTH} levels deep.") from None


def validate(model: type[ModelT], data: Any, what: str) -> ModelT:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        place = " > ".join(map(str, problem["loc"])) or "the top"
        raise CodegenError(f"{what} is wrong at {place}: {problem['msg']}.") from None


def _json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise CodegenError(f"{what} is not valid JSON, and may be truncated: {error}.") from None


class _Constructor(SafeConstructor):
    """Builds only the types that JSON has. For example, a date stays text."""


for _tag in ("timestamp", "binary", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:set", SafeConstructor.construct_yaml_map)


def _yaml(text: str, what: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        node = yaml.compose(text)
        if _count(node, {}) > MAX_VALUES:
            raise CodegenError(f"{what} expands to more than the limit of {MAX_VALUES:,} values.")
        return node and yaml.constructor.construct_document(node)
    except MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CodegenError(f"{what} is not valid YAML{place}: {error.problem}.") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise CodegenError(f"{what} is not valid YAML: {' '.join(str(error).split())}.") from None


def _count(node: Any, counted: dict[int, int]) -> int:
    """Count the values that a node would expand to, without expanding it."""
    if id(node) not in counted:
        members = node.value if isinstance(node, CollectionNode) else ()
        pairs = (member if isinstance(member, tuple) else (member,) for member in members)
        counted[id(node)] = 1 + sum(_count(each, counted) for pair in pairs for each in pair)
    return counted[id(node)]


def _plain(value: Any, depth: int) -> Any:
    """Expand aliases and make every key a string, so that YAML gives just what JSON would."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else json.dumps(key): _plain(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return value
