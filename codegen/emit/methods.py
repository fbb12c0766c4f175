"""What the templates print for one method: its signature, its docstring and its `Call`."""

from __future__ import annotations

from dataclasses import replace

from openapi_python_client.parser.openapi import Endpoint
from openapi_python_client.parser.properties import ModelProperty
from openapi_python_client.parser.properties.protocol import PropertyProtocol

from codegen.emit.annotations import Annotations, Spelling
from codegen.emit.library_input import parsed_names
from codegen.emit.text import literal
from codegen.normalized import layout
from codegen.normalized.keep import DROPPED_NOTE
from codegen.normalized.layout import Value
from codegen.spec.document import CAP_FIELD, Json

_CAP_DOC = "The most that this call may cost, in US dollars. "
_PAID_DOCS = (
    ("business_id", "Your id for the order. The same request under another id is a new purchase."),
    ("take", "Change it to buy another result for the same request."),
    ("idempotency_key", "Your own key, instead of the one made from the request."),
    ("allow_unpriced", "Send the call even if there is no price to compare with the cap."),
)
#: The return type for each kind of reply that has no schema. `runtime.replies` reads each kind.
_PLAIN_REPLIES = {"text": "str", "nothing": "None", "undeclared": "Any"}


class MethodView:
    """Joins an operation of the normalized document with the types that the library parsed."""

    def __init__(
        self, method: str, path: str, operation: Json, parsed: Endpoint, annotations: Annotations
    ) -> None:
        self.route = f"{method} {path}"
        self.dotted: str = operation["operationId"]
        self.name = self.dotted.rpartition(".")[2]
        #: The module that has its `build` function, and the package that holds that module.
        self.module = str(parsed.name)
        self.package = f"sume_client._api.{parsed.tags[0]}"
        self.metadata = layout.extension(operation)
        self.paid: bool = self.metadata["paid"]
        self.pages: Json | None = self.metadata["pages"]
        self.reply: str = self.metadata["reply"]

        self._method, self._path, self._operation = method, path, operation
        self._body: Json = operation.get("requestBody", {})
        self._annotations = annotations
        self._reply_type = parsed.responses.patterns[0].prop
        arguments = layout.arguments(operation)
        self._types = self._argument_types(arguments, parsed)
        self.arguments = sorted(arguments, key=lambda each: not each.required)

    def _argument_types(self, values: list[Value], parsed: Endpoint) -> dict[str, PropertyProtocol]:
        props: list[PropertyProtocol] = [prop for _, prop in parsed.iter_all_parameters()]
        body = parsed.bodies[0].prop if parsed.bodies else None
        if isinstance(body, ModelProperty):
            props += self._annotations.fields(body)
        by_name = {prop.name.get_untrusted_value(): prop for prop in props}
        return {
            each.name: body if body and each.location == "content" else by_name[name]
            for each, name in zip(values, parsed_names(values), strict=True)
        }

    # The signature

    def annotation(self, argument: Value, spelling: Spelling) -> str:
        file = "Content" if argument.location == "content" else "FilePart"
        spelling = replace(spelling, mapping="Mapping", file=file)
        return self._annotations.write(self._types[argument.name], spelling)

    def returned(self, spelling: Spelling) -> str:
        """Return the type of the reply, or of one item if the reply has pages."""
        if self.reply in _PLAIN_REPLIES and not self.pages:
            return _PLAIN_REPLIES[self.reply]
        return self._annotations.write(self._reply_type, spelling)

    def parser(self, spelling: Spelling) -> str:
        if self.reply in _PLAIN_REPLIES and not self.pages:
            return f"_replies.{self.reply}"
        return f"_replies.Parser[{self.returned(spelling)}]().{'item' if self.pages else 'reply'}"

    def at(self, *locations: str) -> list[Value]:
        return [each for each in self.arguments if each.location in locations]

    @property
    def takes_extra_body(self) -> bool:
        return self.paid or bool(layout.extension(self._body).get("object"))

    # The docstring

    @property
    def about(self) -> str:
        facts = [f"`{self.route}`."]
        facts += ["Paid."] if self.paid else []
        facts += ["Fetches further pages as you iterate."] if self.pages else []
        if self._operation.get("deprecated"):
            facts.append(DROPPED_NOTE if self.metadata.get("dropped") else "Deprecated.")
        texts = (self._operation.get(key) for key in ("summary", "description"))
        return "\n\n".join(filter(None, dict.fromkeys([*texts, " ".join(facts)])))

    @property
    def argument_docs(self) -> list[tuple[str, str]]:
        docs = [(each.name, each.description) for each in self.arguments]
        if not self.paid:
            return docs
        by_client = "The client compares it with the estimate."
        check = "Sume enforces it." if self.metadata["cap_in_body"] else by_client
        return [*docs, (CAP_FIELD, _CAP_DOC + check), *_PAID_DOCS]

    # The body of `build`

    @property
    def operation(self) -> str:
        flags = [f"{flag}=True" for flag in layout.FLAGS if self.metadata[flag]]
        return f"Operation({', '.join([literal(self._method), literal(self._path), *flags])})"

    @property
    def call(self) -> str:
        headers = [_entry(each) for each in self.at("header")]
        if cookies := self.at("cookie"):
            headers.append(f"'Cookie': _styles.cookies({_dict(cookies)})")
        if self.reply in ("text", "stream") and not self.paid:
            headers.append(f"'Accept': {literal(layout.reply_of(self._operation)[0])}")
        path = [_value(each) for each in self.at("path")]
        media_type = layout.content_of(self._body)[0]
        keywords = {
            "path": path and f"[{', '.join(path)}]",
            "query": self.at("query") and _dict(self.at("query")),
            "headers": headers and f"{{{', '.join(headers)}}}",
            "body": self._body and self._body_code(),
            "media_type": media_type not in ("", "application/json") and literal(media_type),
            "extra_body": self.takes_extra_body and "extra_body",
            "timeout": "timeout",
        }
        given = [f"{name}={value}" for name, value in keywords.items() if value]
        return f"Call({', '.join([self.operation, *given])})"

    def _body_code(self) -> str:
        if not (whole := self.at("content")):
            return _dict(self.at("body"))
        name = whole[0].name
        needs_an_object = self._body["required"] and layout.extension(self._body)["object"]
        return f"{{}} if {name} is UNSET else {name}" if needs_an_object else name


def _dict(arguments: list[Value]) -> str:
    return f"{{{', '.join(map(_entry, arguments))}}}"


def _entry(argument: Value) -> str:
    if argument.style == "spread":
        return f"**_styles.spread({literal(argument.wire_name)}, {argument.name})"
    return f"{literal(argument.wire_name)}: {_value(argument)}"


def _value(argument: Value) -> str:
    match argument.style:
        case "plain":
            return argument.name
        case "json":
            return f"_styles.as_json({argument.name})"
        case separator:
            return f"_styles.joined({argument.name}, {literal(separator)})"
