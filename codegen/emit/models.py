"""What the templates print for one model: a TypedDict for a request, an attrs class for a reply."""

from __future__ import annotations

from typing import NamedTuple

from openapi_python_client.parser.properties import ModelProperty

from codegen.emit.annotations import Annotations, Spelling
from codegen.emit.library_input import parsed_names
from codegen.names import words
from codegen.normalized import layout
from codegen.spec.document import Json


class FieldView(NamedTuple):
    name: str
    wire_name: str
    annotation: str
    required: bool
    description: str


class ModelView:
    def __init__(
        self, name: str, schema: Json, parsed: ModelProperty, annotations: Annotations
    ) -> None:
        self.name = name
        self.module = parsed.class_info.module_name
        self.description: str = schema.get("description", "")
        self.is_input: bool = layout.extension(schema).get("input", False)
        self.aliases: list[str] = layout.extension(schema).get("aliases", [])
        self._annotations = annotations
        self._fields = layout.fields(schema)
        types = {prop.name.get_untrusted_value(): prop for prop in annotations.fields(parsed)}
        self._types = [types[each] for each in parsed_names(self._fields)]

    def fields(self, model_prefix: str = "_models.") -> list[FieldView]:
        spelling = Spelling("Mapping" if self.is_input else "dict", model_prefix=model_prefix)
        return [
            FieldView(
                each.name,
                each.wire_name,
                self._annotations.write(prop, spelling),
                each.required,
                each.description,
            )
            for each, prop in zip(self._fields, self._types, strict=True)
        ]

    @property
    def wire_names(self) -> dict[str, str]:
        return {each.name: each.wire_name for each in self._fields if each.name != each.wire_name}

    @property
    def keys_are_identifiers(self) -> bool:
        """Whether a TypedDict, whose keys are the names in the request, can use class syntax."""
        return all(
            key.isascii() and key.isidentifier() and key[0].islower() and key not in words.FIELDS
            for key in (each.wire_name for each in self._fields)
        )
