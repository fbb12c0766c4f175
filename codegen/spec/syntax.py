"""Reading JSON or YAML into plain JSON values of a bounded size."""

from __future__ import annotations

import json
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from codegen.errors import Refusal

MAX_DEPTH = 128
#: YAML aliases let a few lines stand for billions of values. A 4 MB document has about 100,000.
MAX_VALUES = 3_000_000


def parse(content: bytes, what: str) -> Any:
    """Go by the content, because neither a file's suffix nor a server's media type is reliable."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal(f"{what} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None
    first = text.lstrip()[:1]
    if not first:
        raise Refusal(f"{what} is empty.")
    if first == "<":
        raise Refusal(f"{what} is an HTML or XML page, not JSON or YAML.")
    try:
        value = _json(text, what) if first in "{[" else _yaml(text, what)
        return _Copier(what).copy(value, depth=0)
    except RecursionError:
        raise Refusal(f"{what} is nested more than {MAX_DEPTH} levels deep.") from None


def _json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise Refusal(f"{what} is not valid JSON, and may be truncated: {error}.") from None


class _Constructor(SafeConstructor):
    """Leaves as text the scalars that YAML has a type for and JSON has not."""


for _tag in ("timestamp", "binary", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


def _yaml(text: str, what: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"{what} is not valid YAML{place}: {error.problem}.") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise Refusal(f"{what} is not valid YAML: {' '.join(str(error).split())}.") from None


class _Copier:
    """Expands aliases and makes every key a string, so that YAML gives just what JSON would."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._count = 0

    def copy(self, value: Any, depth: int) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise Refusal(f"{self._what} holds more than the limit of {MAX_VALUES:,} values.")
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {
                key if isinstance(key, str) else json.dumps(key): self.copy(item, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        if isinstance(value, set):
            raise Refusal(f"{self._what} holds a YAML set, which JSON cannot express.")
        return value
