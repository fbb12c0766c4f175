"""A model's arguments, checked and tidied, so that two spellings of a request are one purchase."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, Union

import pydantic
from typing_extensions import TypedDict

from .schema import KNOWN_VALUES, NULL, Schema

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
_MOST_PROBLEMS = 5


class InvalidArguments(Exception):
    """A model wrote arguments that do not fit the schema. The message is written for the model."""


class Validator:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.model: Any = pydantic.RootModel[_annotation(schema)]  # type: ignore[misc]

    def read(self, arguments: object) -> dict[str, Any]:
        try:
            checked: dict[str, Any] = self.model.model_validate(arguments).root
        except pydantic.ValidationError as error:
            problems = [
                f"{_place(problem['loc'])}: {problem['msg']}"
                for problem in error.errors()[:_MOST_PROBLEMS]
            ]
            raise InvalidArguments(f"Correct the arguments. {'; '.join(problems)}.") from None
        return checked


def _place(steps: Sequence[int | str]) -> str:
    # A step with brackets is pydantic's name for one option of a union, and not a field.
    return ".".join(f"{step!s:.40}" for step in steps if "[" not in str(step)) or "arguments"


def _annotation(schema: Schema) -> Any:
    """Return the type that pydantic checks as `schema` says."""
    kind: Any
    if "anyOf" in schema:
        kind = Union[tuple(map(_annotation, schema["anyOf"]))]  # noqa: UP007
    elif "enum" in schema:
        kind = Literal[tuple(schema["enum"])]
    elif "properties" in schema:
        return _record(schema)
    elif schema.get("type") == "object":
        values = schema.get("additionalProperties")
        kind = dict[str, _annotation(values if isinstance(values, dict) else {})]  # type: ignore[misc]
    elif schema.get("type") == "array":
        kind = list[_annotation(schema.get("items", {}))]  # type: ignore[misc]
    else:
        kind = _SCALARS.get(schema.get("type", ""), pydantic.JsonValue)
    limits: dict[str, Any] = {
        ours: schema[name] for name, ours in _LIMITS.items() if name in schema
    }
    tidy = pydantic.BeforeValidator(partial(_tidy, schema.get("type"), _known_values(schema)))
    return Annotated[kind, pydantic.Field(**limits), tidy]


def _record(schema: Schema) -> Any:
    required = schema.get("required", [])
    fields = {
        name: _annotation(field) if name in required else NotRequired[_annotation(field)]
        for name, field in schema["properties"].items()
    }
    # A blank in a field that is required but nullable can only be sent as a null.
    nulls = [name for name in required if NULL in schema["properties"][name].get("anyOf", [])]
    record = pydantic.with_config(_CONFIG)(TypedDict("Arguments", fields))  # type: ignore[operator]
    return Annotated[record, pydantic.BeforeValidator(partial(_without_blanks, nulls))]


def _known_values(schema: Schema) -> Sequence[object]:
    told = schema.get("description", "").partition(KNOWN_VALUES)[2]
    values: Sequence[object] = schema.get("enum") or told.removesuffix(".").split(", ")
    return values


def _tidy(kind: str | None, known: Sequence[object], value: object) -> object:
    if isinstance(value, bool) and kind in ("integer", "number"):
        raise ValueError("give a number")  # pydantic would read it as 0 or 1
    if not isinstance(value, str):
        return value
    text = value.strip()
    # An exact match comes first, because Sume has both `4K` and `4k`.
    return text if text in known else next((v for v in known if _same(v, text)), text)


def _same(value: object, text: str) -> bool:
    return str(value).casefold() == text.casefold()


def _without_blanks(nulls: Sequence[str], fields: object) -> object:
    """Models fill the fields that they do not mean with a null, an empty text or an empty list."""
    if not isinstance(fields, Mapping):
        return fields
    return dict.fromkeys(nulls) | {
        name: value
        for name, value in fields.items()
        if (value.strip() if isinstance(value, str) else value) not in (None, "", [])
    }
