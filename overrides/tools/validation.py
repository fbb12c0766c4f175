"""
Shows a schema to a chat model, and reads the arguments that the model then writes.

The shown schema uses only what every provider's strict mode accepts, and says the rest in words.
Reading enforces the whole schema, and cleans values so that two spellings are one purchase.
"""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping
from typing import Any

import pydantic

from ..client.checks import NULL, Schema, is_nullable, known_values, list_errors, python_type
from .messages import Refusal

_MAX_PROBLEMS = 5
_MAX_DESCRIPTION_LENGTH = 240
_LIMITS_IN_WORDS = {
    "minimum": "Minimum: {}.",
    "maximum": "Maximum: {}.",
    "minItems": "Minimum items: {}.",
    "maxItems": "Maximum items: {}.",
    "minLength": "Minimum length: {}.",
    "maxLength": "Maximum length: {}.",
}
#: What models write as text when they mean to leave a field out.
_BLANK_WORDS = ("null", "none", "undefined", "[]")


class Validator:
    def __init__(self, schema: Schema) -> None:
        #: The schema of each field that the model may set, as it is enforced.
        self.fields: dict[str, Schema] = schema["properties"]
        #: The schema to show to the model.
        self.schema = _show_object(schema)
        self.model: Any = pydantic.RootModel[python_type(schema, _clean)]  # type: ignore[misc]

    def read(self, arguments: object) -> dict[str, Any]:
        """Return the cleaned arguments, or raise `Refusal`."""
        try:
            return dict(self.model.model_validate(arguments).root)
        except pydantic.ValidationError as error:
            problems = [
                f"{'.'.join(path) or 'arguments'}: {message}"
                for path, message in list_errors(error)[:_MAX_PROBLEMS]
            ]
        # Raised outside `except`. Python cannot collect a cycle through pydantic 2.9's error.
        raise Refusal(f"Correct the arguments. {'; '.join(problems)}.")


def shorten(description: str) -> str:
    """Some of Sume's descriptions have hundreds of words, and every model call pays for them."""
    return textwrap.shorten(description, _MAX_DESCRIPTION_LENGTH, placeholder=" …")


def _show_object(schema: Schema) -> Schema:
    required = schema.get("required", [])
    fields = {
        name: _show_field(name, field, is_optional=name not in required)
        for name, field in schema["properties"].items()
    }
    return {"type": "object", "properties": fields, "required": list(required)}


def _show_field(name: str, schema: Schema, *, is_optional: bool) -> Schema:
    notes = [shorten(schema.get("description", "")) or _name_in_words(name)]
    options = _options(schema, notes)
    if name.endswith(("url", "urls")):
        notes.append("For a file that the user attached, write attachment:N.")
    # OpenAI's strict mode makes the model write every field, so each needs a way to say "nothing".
    # Anthropic's allows only 16 unions in a request, so null is offered only where it is needed.
    kinds = [option for option in options if option != NULL]
    if is_optional and (kinds == [{"type": "string"}] or [k["type"] for k in kinds] == ["array"]):
        notes.append("Leave it empty if unused.")
        options = kinds
    elif is_optional:
        options.append(NULL)
    return {**_any_of(options), "description": " ".join(dict.fromkeys(notes))}


def _options(schema: Schema, notes: list[str]) -> list[Schema]:
    """Return each form that the value may take. What a schema cannot say is added to `notes`."""
    notes += [text.format(schema[key]) for key, text in _LIMITS_IN_WORDS.items() if key in schema]
    if values := schema.get("x-known-values"):
        notes.append(f"Known values: {', '.join(map(str, values))}.")
    kind = schema.get("type")
    if "anyOf" in schema:
        return [option for each in schema["anyOf"] for option in _options(each, notes)]
    if kind is None:
        return [{"type": "boolean"}, {"type": "number"}, {"type": "string"}]
    if kind == "object" and "properties" not in schema:
        notes.append("Write an object as JSON text.")
        return [{"type": "string"}]
    if kind == "object":
        return [_show_object(schema)]
    if kind == "array":
        return [{"type": kind, "items": _any_of(_options(schema.get("items", {}), notes))}]
    if "enum" in schema and kind == "string":
        return [{"type": kind, "enum": list(schema["enum"])}]
    if "enum" in schema:
        notes.append(f"One of {json.dumps(schema['enum'])}.")
    return [{"type": kind}]


def _any_of(options: list[Schema]) -> Schema:
    unique = [option for place, option in enumerate(options) if option not in options[:place]]
    return unique[0] if len(unique) == 1 else {"anyOf": unique or [NULL]}


def _name_in_words(name: str) -> str:
    """Make a description for a field that has none: `end_image_url` gives "The end image URL"."""
    words = ({"url": "URL", "urls": "URLs"}.get(word, word) for word in name.split("_") if word)
    return f"The {' '.join(words)}."


def _clean(schema: Schema, value: object) -> object:
    """
    Normalize one value.

    The result is hashed into the idempotency key. If you change this function, calls that were
    already paid for can get new keys and be bought again.
    """
    if isinstance(value, str) and _is_json_text(schema, value):
        try:
            value = json.loads(value)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
    if isinstance(value, Mapping) and "properties" in schema:
        return _without_blanks(schema, value)
    if isinstance(value, bool) and schema.get("type") in ("integer", "number"):
        raise ValueError("give a number")  # pydantic would read it as 0 or 1
    if not isinstance(value, str):
        return value
    text, known = value.strip(), known_values(schema)
    if text in known:  # an exact match comes first, because Sume has both `4K` and `4k`
        return text
    return next((each for each in known if str(each).casefold() == text.casefold()), text)


def _is_json_text(schema: Schema, text: str) -> bool:
    """Whether `text` opens an object or a list, and the field can hold one."""
    kind = {"{": "object", "[": "array"}.get(text.lstrip()[:1])
    return bool(kind) and any(each.get("type") == kind for each in schema.get("anyOf", [schema]))


def _without_blanks(schema: Schema, fields: Mapping[str, object]) -> dict[str, object]:
    """Models fill the fields that they want to leave out with null, "", [] or a word for those."""
    properties, required = schema["properties"], schema.get("required", [])

    def is_blank(name: str, value: object) -> bool:
        if isinstance(value, list):
            return all(isinstance(each, str | None) and is_blank(name, each) for each in value)
        if not isinstance(value, str):
            return value is None
        word, field = value.strip().casefold(), properties.get(name, {})
        if word not in _BLANK_WORDS or (name in required and not is_nullable(field)):
            return not word
        forms = [field, field.get("items", {}), *field.get("anyOf", [])]
        return all(str(each).casefold() != word for form in forms for each in known_values(form))

    # A required field cannot be left out. If it is nullable, a blank is sent as null.
    nulls = dict.fromkeys(name for name in required if is_nullable(properties[name]))
    return nulls | {name: value for name, value in fields.items() if not is_blank(name, value)}
