"""Which fields of a paid method, and which of Sume's models, a chat model may choose."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from ..client.checks import (
    Schema,
    is_another_methods_model,
    is_file,
    known_models,
    method_fields,
    method_schemas,
)
from ..errors import InputError
from ..transport.settings import tidy
from .validation import shorten

ANOTHER_TAKE = "another_take"

#: Fields for delivery, bookkeeping and money. A pattern also matches fields that Sume adds later.
_APPLICATION_ONLY = re.compile(
    r"mode|metadata|model_params|project_id|wait_timeout_seconds|"
    r".*(webhook|callback|idempotency).*|(.*_)?spend(_.*)?|.*_usd",
    re.IGNORECASE,
)
#: `another_take` is the tool's own argument. A `ToolNode` passes the state in `runtime`.
_RESERVED_NAMES = (ANOTHER_TAKE, "runtime")


def is_application_only_field(name: str) -> bool:
    return bool(_APPLICATION_ONLY.fullmatch(name))


def method_description(method: str) -> str:
    return shorten(method_schemas()[method]["description"])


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
            shown[name] = schema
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
