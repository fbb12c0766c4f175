"""Finds the arguments that Sume will probably refuse. Only quotes run these checks."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic

from ..errors import InputError
from ..paid.catalog import Catalog
from ..paid.prepare import Intent
from ..runtime.call import CAP_FIELD, UNSET, PaidOptions
from ..runtime.canonical import canonical, plain
from ..transport.settings import secure_url, tidy
from .check_catalog import catalog_problems
from .check_schema import (
    is_another_methods_model,
    is_file,
    is_nullable,
    known_models,
    list_errors,
    method_fields,
    method_schemas,
    python_type,
)

#: The arguments that the client adds to every paid method. It checks them itself.
_CLIENT_ARGUMENTS = {CAP_FIELD, *PaidOptions._fields, "extra_body", "timeout"} - {"cap"}


class ValueChecker:
    """Each check returns what is wrong, by field."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._fields = method_fields(method)
        self._required = method_schemas()[method]["parameters"]["required"]
        self._adapters: dict[str, pydantic.TypeAdapter[Any]] = {}

    def check_arguments(self, arguments: Mapping[Any, Any]) -> dict[str, str]:
        values = {name: arguments[name] for name in arguments if name not in _CLIENT_ARGUMENTS}
        if isinstance(extra := arguments.get("extra_body"), Mapping):
            # It is meant for fields that the schema lacks, so only the known ones are checked.
            values |= {name: value for name, value in extra.items() if name in self._fields}
        problems = {}
        for name, value in values.items():
            if name not in self._fields:
                hint = _suggest(name, [*self._fields, *_CLIENT_ARGUMENTS])
                problems[str(name)] = f"{self._method} has no argument {name!r:.80}.{hint}"
            elif value is not UNSET and (problem := self._check_value(name, value)):
                problems[name] = problem
        missing = [name for name in self._required if values.get(name, UNSET) is UNSET]
        return problems | dict.fromkeys(missing, "It is required.")

    def check_model(self, catalog: Catalog, intent: Intent) -> dict[str, str]:
        if not isinstance(intent.body, Mapping) or not intent.request.is_json:
            return {}
        body = plain(intent.body)
        model = body.get("model")
        if not isinstance(model, str):
            rows = catalog.for_route(intent.request.operation)
            return catalog_problems(rows[0], body) if len(rows) == 1 else {}
        if is_another_methods_model(self._method, model):
            return {"model": f"{model} belongs to another method, not to {self._method}."}
        if row := catalog.find(model):
            return catalog_problems(row, body)
        # The routers have models that the catalog lacks. They work, but have no price.
        if intent.allow_unpriced and model in known_models(self._method):
            return {}
        hint = _suggest(model, [row["id"] for row in catalog.rows])
        return {"model": f"Sume's catalog has no model {model!r:.80}.{hint}"}

    def _check_value(self, name: str, given: object) -> str | None:
        schema = self._fields[name]
        if is_file(schema) or (given is None and is_nullable(schema)):
            return None
        # Spreadsheet readers give an empty cell as "", None or NaN.
        if given is None or _is_nan(given) or (isinstance(given, str) and not tidy(given)):
            return "It is empty. Give a value, or leave the field out."
        try:
            value = json.loads(canonical(plain(given, "It")))  # as Sume will see it
        except InputError as error:
            return str(error)
        if name not in self._adapters:
            self._adapters[name] = pydantic.TypeAdapter(python_type(schema, lambda _, each: each))
        try:
            self._adapters[name].validate_python(value, strict=True)
        except pydantic.ValidationError as error:
            reasons = (": ".join([*path, message]) for path, message in list_errors(error))
            return f"{'; '.join(dict.fromkeys(reasons)):.400}. It is {value!r:.80}."
        return _check_urls(value) if name.endswith(("_url", "_urls")) else None


def _check_urls(value: object) -> str | None:
    for url in value if isinstance(value, list) else [value]:
        if isinstance(url, str) and (url != tidy(url) or secure_url(url) is None):
            return (
                f"Sume needs a public https URL, not {url!r:.80}. For a local file, pass the URL "
                "that upload() returns."
            )
    return None


def _suggest(given: object, known: Iterable[str]) -> str:
    closest = difflib.get_close_matches(tidy(f"{given!s:.80}").lower(), known, n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and value != value
