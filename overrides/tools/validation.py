"""Checks and cleans a model's arguments, so that two spellings of one request are one purchase."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import pydantic

from ..client.checks import Schema, is_nullable, known_values, list_errors, python_type
from .schema import for_providers, is_free_form_object

_MAX_PROBLEMS = 5


class InvalidArguments(Exception):
    """A model wrote arguments that do not fit the schema. The message is written for the model."""


class Validator:
    def __init__(self, schema: Schema) -> None:
        #: The schema of each field that the model may set, as it is enforced.
        self.fields: dict[str, Schema] = schema["properties"]
        #: The schema to show to the model.
        self.schema = for_providers(schema)
        self.model: Any = pydantic.RootModel[python_type(schema, _clean)]  # type: ignore[misc]

    def read(self, arguments: object) -> dict[str, Any]:
        """Return the cleaned arguments, or raise `InvalidArguments`."""
        try:
            checked: dict[str, Any] = self.model.model_validate(arguments).root
        except pydantic.ValidationError as error:
            problems = [
                f"{'.'.join(path) or 'arguments'}: {message}"
                for path, message in list_errors(error)[:_MAX_PROBLEMS]
            ]
            raise InvalidArguments(f"Correct the arguments. {'; '.join(problems)}.") from None
        return checked


def _clean(schema: Schema, value: object) -> object:
    """
    Normalize one value.

    The result is hashed into the idempotency key. If you change this function, calls that were
    already paid for can get new keys and be bought again.
    """
    if isinstance(value, Mapping) and "properties" in schema:
        return _without_blanks(schema, value)
    if isinstance(value, bool) and schema.get("type") in ("integer", "number"):
        raise ValueError("give a number")  # pydantic would read it as 0 or 1
    if not isinstance(value, str):
        return value
    if is_free_form_object(schema):
        return json.loads(value)  # the model was asked for JSON text
    text, known = value.strip(), known_values(schema)
    if text in known:  # an exact match comes first, because Sume has both `4K` and `4k`
        return text
    return next((each for each in known if str(each).casefold() == text.casefold()), text)


def _without_blanks(schema: Schema, fields: Mapping[str, object]) -> dict[str, object]:
    """Models fill the fields that they want to leave out with null, "" or []."""
    # A required field cannot be left out. If it is nullable, a blank is sent as null.
    nulls = [name for name in schema.get("required", []) if is_nullable(schema["properties"][name])]
    return dict.fromkeys(nulls) | {
        name: value
        for name, value in fields.items()
        if (value.strip() if isinstance(value, str) else value) not in (None, "", [])
    }
