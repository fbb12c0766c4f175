"""
Rewrites a tool's schema so that every model provider accepts it. The original is still enforced.

- The strict modes of OpenAI and Anthropic make every field required. So an optional field also
  accepts null, which means "left out".
- Strict modes have no objects with free keys, and no values without a type.
- Anthropic's strict mode has no limits such as `maximum`, and Gemini has only enums of strings.
  These move into the description.
- Gemini's converter warns about `additionalProperties`. LangChain adds it for a strict mode.
"""

from __future__ import annotations

import json

from ..client.check_schema import KNOWN_VALUES, NULL, Schema

_LIMITS_IN_WORDS = {
    "minimum": "Minimum: {}.",
    "maximum": "Maximum: {}.",
    "minItems": "Minimum items: {}.",
    "maxItems": "Maximum items: {}.",
    "minLength": "Minimum length: {}.",
    "maxLength": "Maximum length: {}.",
}


def for_providers(schema: Schema) -> Schema:
    """Rewrite the schema of an object that has `properties`."""
    required = schema.get("required", [])
    fields = {
        name: _field(name, field, is_optional=name not in required)
        for name, field in schema["properties"].items()
    }
    return {"type": "object", "properties": fields, "required": list(required)}


def is_free_form_object(schema: Schema) -> bool:
    return schema.get("type") == "object" and "properties" not in schema


def _field(name: str, schema: Schema, *, is_optional: bool) -> Schema:
    description = schema.get("description", "")
    if not description.partition(KNOWN_VALUES)[0]:
        description = f"{_name_in_words(name)} {description}".strip()
    notes: list[str] = []
    options = _options(schema, notes) + ([NULL] if is_optional else [])
    return {**_any_of(options), "description": " ".join(dict.fromkeys([description, *notes]))}


def _options(schema: Schema, notes: list[str]) -> list[Schema]:
    """Return each form that the value may take. What a schema cannot say is added to `notes`."""
    notes += [text.format(schema[key]) for key, text in _LIMITS_IN_WORDS.items() if key in schema]
    kind = schema.get("type")
    if "anyOf" in schema:
        return [option for each in schema["anyOf"] for option in _options(each, notes)]
    if kind is None:
        return [{"type": "boolean"}, {"type": "number"}, {"type": "string"}]
    if is_free_form_object(schema):
        notes.append("Write an object as JSON text.")
        return [{"type": "string"}]
    if kind == "object":
        return [for_providers(schema)]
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
