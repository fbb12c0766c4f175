"""The state that the readers of parameters, bodies and replies share."""

from __future__ import annotations

from typing import Any

from codegen.api.normalize import Normalizer
from codegen.api.routes import Note
from codegen.spec.document import Json, resolve


class Context:
    def __init__(self, document: Json) -> None:
        self.document = document
        self.notes: list[Note] = []
        self.inputs = Normalizer(document, self.notes, is_input=True)
        self.outputs = Normalizer(document, self.notes, is_input=False)

    def note(self, place: str, reason: str) -> None:
        self.notes.append(Note(place, reason))

    def follow(self, value: Any, place: str) -> Json:
        target = resolve(self.document, value)
        if target is None:
            self.note(place, f"left untyped: the target of $ref {value['$ref']} is missing")
        return target or {}
