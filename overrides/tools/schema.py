"""Which arguments of a paid method a chat model may set."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Collection, Iterable

from ..client.checks import (
    KNOWN_VALUES,
    NULL,
    Schema,
    is_another_methods_model,
    is_file,
    known_models,
    method_fields,
    method_schemas,
)
from ..errors import InputError
from ..transport.settings import tidy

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


ANOTHER_TAKE = "another_take"

#: Fields for delivery, bookkeeping and money. A pattern also matches fields that Sume adds later.
_APPLICATION_ONLY = re.compile(
    r"mode|metadata|model_params|project_id|wait_timeout_seconds|"
    r".*(webhook|callback|idempotency).*|(.*_)?spend(_.*)?|.*_usd",
    re.IGNORECASE,
)
#: `another_take` is the tool's own argument. A `ToolNode` passes the state in `runtime`.
_RESERVED_NAMES = (ANOTHER_TAKE, "runtime")
_MAX_DESCRIPTION_LENGTH = 240


def is_application_only_field(name: str) -> bool:
    return bool(_APPLICATION_ONLY.fullmatch(name))


def method_description(method: str) -> str:
    return _shorten(method_schemas()[method]["description"])


def field_names(method: str) -> list[str]:
    return list(method_fields(method))


def object_schema(properties: dict[str, Schema], required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required}


GET_RESULT_SCHEMA = object_schema(
    {"id": {"type": "string", "description": "The id that a generation tool returned."}}, ["id"]
)


def tool_schema(
    method: str, fixed: Collection[str], models: Collection[str] | None = None
) -> Schema:
    """
    Return the method's schema without the fields that only the application may set.

    `models` comes from `read_models`. It limits the `model` field, if the method has one.
    """
    required = method_schemas()[method]["parameters"]["required"]
    shown = {}
    for name, schema in method_fields(method).items():
        if name in fixed:
            continue
        if not (is_application_only_field(name) or name in _RESERVED_NAMES or is_file(schema)):
            shown[name] = _shorten_descriptions(schema)
        elif name in required:
            raise InputError(
                f"{method} needs {name}, which a model may not set. Pass fixed={{{name!r}: ...}}."
            )
    if models is not None and "body" in shown:
        raise InputError(
            f"{method} takes its whole body as one argument, so models= cannot be enforced. "
            "Leave out models= for this tool."
        )
    if models is not None and "model" in shown:
        shown["model"] = _model_field(method, models)
        required = ["model", *required]  # Sume's default model may not be an allowed one
    shown[ANOTHER_TAKE] = {
        "type": "boolean",
        "description": "Set only to pay for a new version of a request you made in this turn.",
    }
    return object_schema(shown, [name for name in shown if name in required])


def read_models(models: object) -> tuple[str, ...] | None:
    """Check the `models` option. A model that the document lists gets the document's spelling."""
    if models is None:
        return None
    given = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else []
    if not given or not all(isinstance(model, str) and tidy(model) for model in given):
        raise InputError(
            f"models must be a list of model ids, such as ['flux-2-pro'], not {models!r:.80}. "
            "To allow every model, leave it out."
        )
    known = [str(model) for method in method_schemas() for model in known_models(method)]
    spellings = {model.casefold(): model for model in known}
    names = (m if m in known else spellings.get(m.casefold(), m) for m in map(tidy, given))
    return tuple(dict.fromkeys(names))


def has_allowed_model(method: str, models: Collection[str] | None) -> bool:
    """Whether a tool can be used at all. A video tool cannot if `models` has only image models."""
    return models is None or not all(is_another_methods_model(method, model) for model in models)


def _model_field(method: str, models: Collection[str]) -> Schema:
    if not has_allowed_model(method, models):
        raise InputError(
            f"{method} runs none of the models in models={list(models)}. Add one that it runs, "
            "or leave out this tool."
        )
    # A model that is newer than the document could belong to any method, so each one offers it.
    allowed = [model for model in models if not is_another_methods_model(method, model)]
    return {"type": "string", "enum": allowed, "description": "The model to use."}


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
