"""The generated JSON Schema of each paid method, and the pydantic types that check values by it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.resources import files
from typing import Annotated, Any, Literal, NotRequired, TypeAlias, Union

import pydantic
from typing_extensions import TypedDict

Schema: TypeAlias = dict[str, Any]
#: Gets a schema and the value given for it, and returns the value to check.
Cleaner: TypeAlias = Callable[[Schema, object], object]

NULL: Schema = {"type": "null"}
#: If an enum is not enforced, the generator ends its description with this text and the values.
KNOWN_VALUES = "Known values: "

_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_LIMITS = {
    "minimum": "ge",
    "maximum": "le",
    "minItems": "min_length",
    "maxItems": "max_length",
    "minLength": "min_length",
    "maxLength": "max_length",
}
_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


@cache
def method_schemas() -> dict[str, Any]:
    """Return the `description` and `parameters` of each paid method, by its dotted name."""
    methods: dict[str, Any] = json.loads((files("sume_client") / "_arguments.json").read_bytes())
    return methods


def method_fields(method: str) -> dict[str, Schema]:
    fields: dict[str, Schema] = method_schemas()[method]["parameters"]["properties"]
    return fields


def known_values(schema: Schema) -> Sequence[object]:
    """Return the values of an enum, whether it is enforced or only listed in the description."""
    listed = schema.get("description", "").partition(KNOWN_VALUES)[2]
    values: Sequence[object] = schema.get("enum") or listed.removesuffix(".").split(", ")
    return [value for value in values if value != ""]


def known_models(method: str) -> Sequence[object]:
    return known_values(method_fields(method).get("model", {}))


def is_another_methods_model(method: str, model: str) -> bool:
    """Whether the document lists this model for some paid method, but not for this one."""
    own = known_models(method)
    return (
        bool(own) and model not in own and any(model in known_models(m) for m in method_schemas())
    )


def is_nullable(schema: Schema) -> bool:
    return NULL in schema.get("anyOf", [])


def is_file(schema: Schema) -> bool:
    """Whether the field accepts only file content."""
    if "anyOf" in schema:
        return all(is_file(option) for option in schema["anyOf"] if option != NULL)
    return is_file(schema["items"]) if "items" in schema else schema.get("format") == "binary"


def python_type(schema: Schema, clean: Cleaner) -> Any:
    """Return a type that pydantic checks as `schema` says. `clean` first sees each nested value."""
    kind: Any
    if "anyOf" in schema:
        kind = Union[tuple(python_type(option, clean) for option in schema["anyOf"])]  # noqa: UP007
    elif "enum" in schema:
        kind = Literal[tuple(schema["enum"])]
    elif "properties" in schema:
        kind = _typed_dict(schema, clean)
    elif schema.get("type") == "object":
        values = schema.get("additionalProperties")
        kind = dict[str, python_type(values if isinstance(values, dict) else {}, clean)]  # type: ignore[misc]
    elif schema.get("type") == "array":
        kind = list[python_type(schema.get("items", {}), clean)]  # type: ignore[misc]
    else:
        kind = _SCALARS.get(schema.get("type", ""), pydantic.JsonValue)
    limits: dict[str, Any] = {
        ours: schema[name] for name, ours in _LIMITS.items() if name in schema
    }
    cleaner = pydantic.BeforeValidator(partial(clean, schema))
    return Annotated[kind, pydantic.Field(**limits), cleaner]


def list_errors(error: pydantic.ValidationError) -> list[tuple[list[str], str]]:
    """Return the path and the message of each error."""
    # A step with brackets is pydantic's name for one option of a union. It is not a field.
    return [
        ([f"{step!s:.40}" for step in each["loc"] if "[" not in str(step)], each["msg"])
        for each in error.errors()
    ]


def _typed_dict(schema: Schema, clean: Cleaner) -> Any:
    required = schema.get("required", [])
    types = {name: python_type(field, clean) for name, field in schema["properties"].items()}
    fields = {name: kind if name in required else NotRequired[kind] for name, kind in types.items()}
    return pydantic.with_config(_CONFIG)(TypedDict("Arguments", fields))  # type: ignore[operator]
