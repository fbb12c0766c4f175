"""
The base class of the generated reply models, and the decoding of plain JSON into them.

Decoding never fails on a field. Sume's replies can be newer than its document, and a reply may
describe something that is already paid for. So an unknown field is kept, a missing one reads as
`UNSET`, and a value that is not of the declared type stays the plain JSON that it was.
"""

from __future__ import annotations

import re
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
    Union,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

import attrs

from .call import UNSET, Unset

T = TypeVar("T")

#: The types that a value may have: the members of a union, or a single type.
Options = tuple[Any, ...]

_SECRET_FIELDS = frozenset({"upload_url", "upload_headers"})
_URL_QUERY = re.compile(r"(https?://[^\s?'\"]*\?)[^\s'\"]+")
_API_KEY = re.compile(r"(sume_live_)[\w-]+")


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(attrs.field,))
def model(cls: type[T]) -> type[T]:
    """Make an attrs class. Only `__init__` is generated, which keeps importing a model fast."""
    return attrs.define(cls, kw_only=True, slots=False, repr=False, eq=False, match_args=False)


@model
class Model:
    """An object in a reply."""

    #: The JSON name of each attribute whose Python name is different.
    _wire_names: ClassVar[dict[str, str]] = {}

    #: The fields that the document does not declare, as plain JSON.
    additional_properties: dict[str, Any] = attrs.field(factory=dict)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Build the model from plain JSON."""
        rest = dict(data)
        declared = {
            field.attribute: decode(field.options, rest.pop(name, UNSET))
            for name, field in _fields(cls).items()
        }
        return cls(**declared, additional_properties=rest)

    def to_dict(self) -> dict[str, Any]:
        """Return the plain JSON that the model came from."""
        return cast(dict[str, Any], _as_plain_json(self))

    def _by_json_name(self) -> dict[str, Any]:
        declared = {name: getattr(self, f.attribute) for name, f in _fields(type(self)).items()}
        present = {name: value for name, value in declared.items() if value is not UNSET}
        return present | self.additional_properties

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Model):
            return NotImplemented
        return type(self) is type(other) and self._by_json_name() == other._by_json_name()

    def __repr__(self) -> str:
        # A repr ends up in logs, and anyone who has a presigned URL can use it.
        fields = ", ".join(
            f"{name}={'...' if name in _SECRET_FIELDS else repr(value)}"
            for name, value in self._by_json_name().items()
        )
        fields = _API_KEY.sub(r"\1...", _URL_QUERY.sub(r"\1...", fields))
        return f"{type(self).__name__}({fields})"

    if not TYPE_CHECKING:  # Type checkers must still catch a misspelled field.

        def __getattr__(self, name):
            undeclared = vars(self).get("additional_properties", {})
            if name in undeclared and not name.startswith("_"):
                return undeclared[name]
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def options_of(*hints: Any) -> Options:
    """Flatten type hints into the types that they allow."""
    return tuple(
        option
        for hint in hints
        for option in (get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,))
    )


def decode(options: Options, value: Any) -> Any:
    """Turn the objects in plain JSON into the models that `options` declares for them."""
    if isinstance(value, list):
        items = _item_options(options, list)
        return [decode(items, item) for item in value] if items else value
    if not isinstance(value, dict):
        return value
    models = [option for option in options if _is_model(option)]
    if values := _item_options(options, dict):
        models = [option for option in models if _has_required(option, value)]
        if not models:
            return {name: decode(values, item) for name, item in value.items()}
    return _choose_variant(models, value).from_dict(value) if models else value


def fits(option: Any, value: Any) -> bool:
    """Say whether `value` is of this type. Of an object, only the tag fields are checked."""
    if option is Any:
        return True
    if get_origin(option) is Literal:
        return any(value == known and type(value) is type(known) for known in get_args(option))
    if _is_model(option):
        return isinstance(value, dict) and _tags_match(option, value)
    kind = get_origin(option) or option
    return type(value) is kind or (kind is float and type(value) is int)


class _Field(NamedTuple):
    attribute: str
    options: Options
    required: bool
    #: A tag field allows only one value, so it identifies a variant of a union.
    is_tag: bool


_FIELDS: dict[type[Model], dict[str, _Field]] = {}


def _fields(cls: type[Model]) -> dict[str, _Field]:
    if cls in _FIELDS:
        return _FIELDS[cls]
    # Hints are read on first use, because reading them imports the models that they name.
    hints = get_type_hints(cls)
    fields = {}
    for attribute in attrs.fields(cast(type[attrs.AttrsInstance], cls)):
        if attribute.name == "additional_properties":
            continue
        options = tuple(each for each in options_of(hints[attribute.name]) if each is not Unset)
        fields[cls._wire_names.get(attribute.name, attribute.name)] = _Field(
            attribute.name,
            options,
            required=attribute.default is not UNSET,
            is_tag=len(options) == 1 and get_origin(options[0]) is Literal,
        )
    return _FIELDS.setdefault(cls, fields)


def _is_model(option: Any) -> bool:
    return get_origin(option) is None and isinstance(option, type) and issubclass(option, Model)


def _item_options(options: Options, container: object) -> Options:
    return options_of(*(get_args(each)[-1] for each in options if get_origin(each) is container))


def _choose_variant(models: list[type[Model]], data: dict[str, Any]) -> type[Model]:
    if len(models) == 1:
        return models[0]
    # An unknown variant becomes a bare `Model`, so that it is not mistaken for a known one.
    candidates = [each for each in models if _tags_match(each, data)] or [Model]
    return max(candidates, key=lambda each: (_has_required(each, data), _match_score(each, data)))


def _tags_match(cls: type[Model], data: dict[str, Any]) -> bool:
    return all(
        fits(field.options[0], data[name])
        for name, field in _fields(cls).items()
        if field.is_tag and name in data
    )


def _has_required(cls: type[Model], data: dict[str, Any]) -> bool:
    return all(name in data for name, field in _fields(cls).items() if field.required)


def _match_score(cls: type[Model], data: dict[str, Any]) -> int:
    # An open enum is `Literal[...] | str`, so a value that it lists counts twice.
    matches = [
        sum(fits(option, data[name]) for option in field.options)
        for name, field in _fields(cls).items()
        if name in data
    ]
    return sum(matches) - matches.count(0)


def _as_plain_json(value: Any) -> Any:
    """Copy `value` with each model as a dict. It is a loop, because a reply can be very deep."""
    root = [value]
    pending: list[tuple[Any, Any]] = [(root, 0)]
    while pending:
        parent, key = pending.pop()
        item = parent[key]
        if isinstance(item, Model | dict):
            parent[key] = copy = dict(item._by_json_name() if isinstance(item, Model) else item)
            pending += ((copy, name) for name in copy)
        elif isinstance(item, list):
            parent[key] = list(item)
            pending += ((parent[key], index) for index in range(len(item)))
    return root[0]
