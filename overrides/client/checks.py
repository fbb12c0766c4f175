"""
Finds what is wrong with a paid method's arguments, for quotes and tools. It does no I/O.

There are two sources. The generated JSON Schema says what the method takes, and a row of Sume's
catalog says what one model takes. A check returns its problems by field.
"""

from __future__ import annotations

import difflib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from importlib.resources import files
from typing import Annotated, Any, Literal, NotRequired, TypeAlias, Union

import pydantic
from typing_extensions import TypedDict

from ..errors import InputError, shown
from ..paid.catalog import Catalog, Row
from ..paid.prepare import Intent
from ..runtime.call import CAP_FIELD, UNSET, PaidOptions, dig
from ..runtime.encoding import canonical, plain
from ..transport.settings import secure_url, tidy

Schema: TypeAlias = dict[str, Any]
#: Gets a schema and the value given for it, and returns the value to check.
Cleaner: TypeAlias = Callable[[Schema, object], object]

NULL: Schema = {"type": "null"}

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
#: The arguments that the client adds to every paid method. It checks them itself.
_CLIENT_ARGUMENTS = {CAP_FIELD, *PaidOptions._fields, "extra_body", "timeout"} - {"cap"}

#: For a request field, the capability that lists its allowed values.
_VALUE_LISTS = {
    "resolution": "resolutions",
    "aspect_ratio": "aspect_ratios",
    "quality": "qualities",
    "output_format": "output_formats",
    "duration": "duration_values",
}
#: For a request field, the capability that is false if the model cannot use the field.
_FEATURES = {
    "image_urls": "image_edit",
    "image_url": "image_to_video",
    "end_image_url": "end_frame",
    "video_url": "video_to_video",
    "reference_image_urls": "reference_images",
    "reference_video_urls": "reference_videos",
    "reference_audio_urls": "reference_audios",
    "generate_audio": "audio",
}
#: Values that the routers spell in two ways, while the catalog lists one.
_ALIASES = {"4k": "4K", "jpg": "jpeg"}


class ValueChecker:
    """Checks calls of one method. It keeps what pydantic compiles, so use one for a batch."""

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
                label = name[:80] if isinstance(name, str) else shown(name)
                hint = _suggest(label, [*self._fields, *_CLIENT_ARGUMENTS])
                problems[label] = f"{self._method} has no argument {shown(name)}.{hint}"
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
        return {"model": f"Sume's catalog has no model {shown(model)}.{hint}"}

    def _check_value(self, name: str, given: object) -> str | None:
        schema = self._fields[name]
        takes_none = is_nullable(schema) or name not in self._required
        if is_file(schema) or (given is None and takes_none):
            return None
        try:
            value = plain(given, "It")
            # Spreadsheet readers give an empty cell as "", None or NaN.
            if value is None or value != value or (isinstance(value, str) and not tidy(value)):
                return "It is empty. Give a value, or leave the field out."
            value = json.loads(canonical(value))  # as Sume will see it
        except InputError as error:
            return str(error)
        if name not in self._adapters:
            self._adapters[name] = pydantic.TypeAdapter(python_type(schema, _without_nulls))
        try:
            self._adapters[name].validate_python(value, strict=True)
        except pydantic.ValidationError as error:
            reasons = (": ".join([*path, message]) for path, message in list_errors(error))
            return f"{'; '.join(dict.fromkeys(reasons)):.400}. It is {shown(value)}."
        return _check_urls(value) if name.endswith(("_url", "_urls")) else None


def _without_nulls(schema: Schema, value: object) -> object:
    """Drop what the client leaves out of an object: `None` for an optional field."""
    if not isinstance(value, dict):
        return value
    optional = schema.get("properties", {}).keys() - schema.get("required", ())
    return {name: item for name, item in value.items() if item is not None or name not in optional}


def _check_urls(value: object) -> str | None:
    for url in value if isinstance(value, list) else [value]:
        if isinstance(url, str) and (url != tidy(url) or secure_url(url) is None):
            return (
                f"Sume needs a public https URL, not {shown(url)}. For a local file, pass the URL "
                "that upload() returns."
            )
    return None


def _suggest(given: str, known: Iterable[str]) -> str:
    closest = difflib.get_close_matches(tidy(given[:80]).lower(), known, n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""


# What the schema says


@cache
def method_schemas() -> dict[str, Any]:
    """Return the `description` and `parameters` of each paid method, by its dotted name."""
    methods: dict[str, Any] = json.loads((files("sume_client") / "_arguments.json").read_bytes())
    return methods


def method_fields(method: str) -> dict[str, Schema]:
    fields: dict[str, Schema] = method_schemas()[method]["parameters"]["properties"]
    return fields


def known_values(schema: Schema) -> Sequence[object]:
    """Return the values of an enum, whether or not other values are accepted too."""
    values: Sequence[object] = schema.get("enum") or schema.get("x-known-values", ())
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


# What the catalog says


def catalog_problems(row: Row, body: Mapping[str, Any]) -> dict[str, str]:
    """Return what is wrong, by field. Whatever the row does not mention is allowed."""
    model, rules, problems = row["id"], row.get("request_fields"), {}
    for field in rules if isinstance(rules, dict) else ():
        if dig(rules, field, "required") is True and field not in body:
            problems[field] = f"{model} needs it."
    for field, value in body.items():
        # Models of other kinds, such as lip sync, give these fields meanings of their own.
        is_described = row.get("kind") in ("image", "video") and field in _FEATURES
        lacks_feature = is_described and dig(row, "capabilities", _FEATURES[field]) is False
        if dig(rules, field, "omit") is True or (value and lacks_feature):
            problems[field] = f"{model} does not support it. Leave it out, or choose another model."
        elif wanted := _expected(row, field, value):
            problems[field] = f"{model} takes {wanted}, not {shown(value)}."
    return problems


def allowed_values(row: Row, field: str) -> list[Any]:
    """Return the values that the row lists for a field. An empty list means that it lists none."""
    values = dig(row, "capabilities", _VALUE_LISTS.get(field, ""))
    return values if isinstance(values, list) else []


def allowed_range(row: Row, field: str) -> tuple[float | None, float | None]:
    """Return the lowest and highest number that the row allows for a field."""
    limits = {
        "duration": dig(row, "capabilities", "duration_seconds"),
        "num_images": {"max": dig(row, "capabilities", "max_images")},
    }
    places = [dig(row, "request_fields", field), limits.get(field)]
    lowest, highest = (
        next(filter(_is_number, (dig(place, end) for place in places)), None)
        for end in ("min", "max")
    )
    return lowest, highest


def join(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _expected(row: Row, field: str, value: object) -> str | None:
    """Describe the allowed values, unless `value` is one of them."""
    if field == "duration" and value == "auto":
        return None
    values = allowed_values(row, field)
    if values and value not in values and _ALIASES.get(str(value)) not in values:
        return f"one of {join(values)}"
    lowest, highest = allowed_range(row, field)
    if isinstance(value, int | float):
        if lowest is not None and value < lowest:
            return f"at least {lowest}"
        if highest is not None and value > highest:
            return f"at most {highest}"
    return None


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
