"""The JSON Schema that a chat model sees for a paid method."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias

from ..errors import InputError

Schema: TypeAlias = dict[str, Any]

ANOTHER_TAKE = "another_take"
NULL: Schema = {"type": "null"}
#: The generator ends a description with this and a list, for an enum that is not enforced.
KNOWN_VALUES = "Known values: "

#: Fields for delivery, bookkeeping and money. A pattern also matches fields that Sume adds later.
_APPLICATION_ONLY = re.compile(
    r"mode|metadata|model_params|project_id|wait_timeout_seconds|"
    r".*(webhook|callback|idempotency).*|(.*_)?spend(_.*)?|.*_usd",
    re.IGNORECASE,
)
#: The tool's own argument, and the one through which a `ToolNode` passes the state.
_RESERVED_NAMES = (ANOTHER_TAKE, "runtime")
_MAX_DESCRIPTION_LENGTH = 240


def is_application_only_field(name: str) -> bool:
    return bool(_APPLICATION_ONLY.fullmatch(name))


def method_description(method: str) -> str:
    return _shorten(_methods()[method]["description"])


def tool_schema(method: str, fixed: Collection[str]) -> Schema:
    """Return the method's schema without the fields that only the application may set."""
    whole = _methods()[method]["parameters"]
    shown = {}
    for name, schema in whole["properties"].items():
        if name in fixed:
            continue
        if not (is_application_only_field(name) or name in _RESERVED_NAMES or _is_file(schema)):
            shown[name] = _shorten_descriptions(schema)
        elif name in whole["required"]:
            raise InputError(
                f"{method} needs {name}, which a model may not set. Pass fixed={{{name!r}: ...}}."
            )
    shown[ANOTHER_TAKE] = {
        "type": "boolean",
        "description": "Set only to pay for a new version of a request you made in this turn.",
    }
    return object_schema(shown, [name for name in whole["required"] if name in shown])


def field_names(method: str) -> list[str]:
    return list(_methods()[method]["parameters"]["properties"])


def object_schema(properties: dict[str, Schema], required: list[str]) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


@cache
def _methods() -> dict[str, Any]:
    methods: dict[str, Any] = json.loads((files("sume_client") / "_arguments.json").read_bytes())
    return methods


def _is_file(schema: Schema) -> bool:
    """Whether the field accepts only file content, which a model cannot write."""
    if "anyOf" in schema:
        return all(_is_file(each) for each in schema["anyOf"] if each != NULL)
    return _is_file(schema["items"]) if "items" in schema else schema.get("format") == "binary"


def _shorten_descriptions(schema: Schema) -> Schema:
    short = dict(schema)
    if "description" in schema:
        short["description"] = _shorten(schema["description"])
    if "items" in schema:
        short["items"] = _shorten_descriptions(schema["items"])
    if "anyOf" in schema:
        short["anyOf"] = [_shorten_descriptions(option) for option in schema["anyOf"]]
    if "properties" in schema:
        fields = schema["properties"].items()
        short["properties"] = {name: _shorten_descriptions(each) for name, each in fields}
    return short


def _shorten(description: str) -> str:
    """Some of Sume's descriptions have hundreds of words, and every model call pays for them."""
    prose, marker, values = description.partition(KNOWN_VALUES)
    short = textwrap.shorten(prose, _MAX_DESCRIPTION_LENGTH, placeholder=" …")
    return f"{short} {marker}{values}".strip()
