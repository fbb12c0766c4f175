"""What a model is told about a paid method: its generated schema, less all that is the host's."""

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
#: How the generator ends the description of an enum that is told and not enforced.
KNOWN_VALUES = "Known values: "

#: Delivery, bookkeeping and money. A pattern, so that it also fits fields that Sume adds later.
_HOSTS = re.compile(
    r"mode|metadata|model_params|project_id|wait_timeout_seconds|"
    r".*(webhook|callback|idempotency).*|(.*_)?spend(_.*)?|.*_usd",
    re.IGNORECASE,
)
#: The tool's own, and the one through which a `ToolNode` passes the state.
_TAKEN = (ANOTHER_TAKE, "runtime")
_LONGEST_DESCRIPTION = 240


def is_hosts(name: str) -> bool:
    return bool(_HOSTS.fullmatch(name))


def describe(method: str) -> str:
    return _shorten(_methods()[method]["description"])


def parameters(method: str, fixed: Collection[str]) -> Schema:
    whole = _methods()[method]["parameters"]
    shown = {}
    for name, schema in whole["properties"].items():
        if name in fixed:
            continue
        if not (is_hosts(name) or name in _TAKEN or _takes_files(schema)):
            shown[name] = _trim(schema)
        elif name in whole["required"]:
            raise InputError(
                f"{method} needs {name}, which a model may not set. Pass fixed={{{name!r}: ...}}."
            )
    shown[ANOTHER_TAKE] = {
        "type": "boolean",
        "description": "Set only to pay for a new version of a request you made in this turn.",
    }
    return object_of(shown, [name for name in whole["required"] if name in shown])


def field_names(method: str) -> list[str]:
    return list(_methods()[method]["parameters"]["properties"])


def object_of(properties: dict[str, Schema], required: list[str]) -> Schema:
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


def _takes_files(schema: Schema) -> bool:
    """A model can write no bytes, so it is shown no field that takes nothing else."""
    if "anyOf" in schema:
        return all(_takes_files(each) for each in schema["anyOf"] if each != NULL)
    return _takes_files(schema["items"]) if "items" in schema else schema.get("format") == "binary"


def _trim(schema: Schema) -> Schema:
    trimmed = dict(schema)
    if "description" in schema:
        trimmed["description"] = _shorten(schema["description"])
    if "items" in schema:
        trimmed["items"] = _trim(schema["items"])
    if "anyOf" in schema:
        trimmed["anyOf"] = [_trim(option) for option in schema["anyOf"]]
    if "properties" in schema:
        trimmed["properties"] = {name: _trim(each) for name, each in schema["properties"].items()}
    return trimmed


def _shorten(description: str) -> str:
    """Sume's descriptions run to hundreds of words, and every model call pays for them."""
    prose, marker, values = description.partition(KNOWN_VALUES)
    short = textwrap.shorten(prose, _LONGEST_DESCRIPTION, placeholder=" …")
    return f"{short} {marker}{values}".strip()
