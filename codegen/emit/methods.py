"""What the templates print for one method: its signature, its docstring and its `Call`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from codegen.api.routes import Argument
from codegen.emit.components import RETURNS
from codegen.emit.generator import Generator, Scope
from codegen.emit.text import literal, or_unset
from codegen.names.methods import Method
from codegen.spec.document import PLACEHOLDER, bare_path

_CAP_DOC = "The most that this call may cost, in US dollars. "
_PAID_DOCS = (
    ("business_id", "Keeps two orders with the same request apart."),
    ("take", "Another value buys another result for the same request."),
    ("idempotency_key", "Your own key, instead of the one made from the request."),
    ("allow_unpriced", "Send it even if there is no price to hold against the cap."),
)
#: What a reply that is not JSON is returned as. `wire.replies` has a reader for each kind.
_PLAIN_REPLIES = {"text": "str", "nothing": "None", "undeclared": "Any"}


class Parameter(NamedTuple):
    name: str
    annotation: str
    argument: Argument

    def __str__(self) -> str:
        if self.argument.required:
            return f"{self.name}: {self.annotation}"
        return f"{self.name}: {or_unset(self.annotation)} = UNSET"


@dataclass(frozen=True)
class MethodView:
    method: Method
    parameters: list[Parameter]
    #: The type of the reply, or of one item if the reply has pages.
    returned: str
    parser: str

    @classmethod
    def build(cls, method: Method, generator: Generator, scope: Scope) -> MethodView:
        route, properties = method.route, generator.properties(method)
        parameters = []
        for argument in route.arguments:
            name = method.arguments[argument.key]
            file = "Content" if argument.location == "content" else "FilePart"
            annotation = generator.annotation(
                properties[name], replace(scope, mapping="Mapping", file=file)
            )
            parameters.append(Parameter(name, annotation, argument))
        parameters.sort(key=lambda each: not each.argument.required)
        if route.reply.kind in _PLAIN_REPLIES and not route.pages:
            kind = route.reply.kind
            return cls(method, parameters, _PLAIN_REPLIES[kind], f"_replies.{kind}")
        returned = generator.annotation(properties[RETURNS], scope)
        reader = "item" if route.pages else "reply"
        return cls(method, parameters, returned, f"_replies.Parser[{returned}]().{reader}")

    def at(self, *locations: str) -> list[Parameter]:
        return [each for each in self.parameters if each.argument.location in locations]

    @property
    def keywords(self) -> list[Parameter]:
        return [each for each in self.parameters if each.argument.location != "path"]

    @property
    def takes_extra_body(self) -> bool:
        route = self.method.route
        return route.guard.paid or (route.body is not None and route.body.is_object)

    @property
    def template(self) -> str:
        """The path with our names for its placeholders, so that upstream's do not matter."""
        names = iter(each.name for each in self.at("path"))
        return PLACEHOLDER.sub(lambda _: f"{{{next(names)}}}", bare_path(self.method.route.path))

    @property
    def operation(self) -> str:
        route = self.method.route
        flags = [
            f"{flag}=True"
            for flag in ("paid", "cap_in_body", "resendable", "makes_job")
            if getattr(route.guard, flag)
        ]
        return f"Operation({', '.join([literal(route.method), literal(self.template), *flags])})"

    @property
    def about(self) -> str:
        route = self.method.route
        facts = [f"`{route.method} {self.template}`."]
        facts += ["Paid."] if route.guard.paid else []
        facts += ["Follows the cursor."] if route.pages else []
        facts += ["Deprecated."] if route.deprecated else []
        paragraphs = dict.fromkeys([route.summary, route.description, " ".join(facts)])
        return "\n\n".join(filter(None, paragraphs))

    @property
    def argument_docs(self) -> list[tuple[str, str]]:
        docs = [(each.name, each.argument.description) for each in self.parameters]
        guard = self.method.route.guard
        if not guard.paid:
            return docs
        check = "Sume enforces it." if guard.cap_in_body else "It is held against the estimate."
        return [*docs, ("generation_spend_cap_usd", _CAP_DOC + check), *_PAID_DOCS]

    @property
    def call(self) -> str:
        route = self.method.route
        body = route.body
        headers = [_entry(each) for each in self.at("header")]
        if cookies := self.at("cookie"):
            headers.append(f"'Cookie': _styles.cookies({_dict(cookies)})")
        if route.reply.kind in ("text", "stream") and not route.guard.paid:
            headers.append(f"'Accept': {literal(route.reply.media_type)}")
        path = [_value(each) for each in self.at("path")]
        keywords = {
            "path": path and f"[{', '.join(path)}]",
            "query": self.at("query") and _dict(self.at("query")),
            "headers": headers and f"{{{', '.join(headers)}}}",
            "body": body and self._body(body.required and body.is_object),
            "media_type": body
            and body.media_type != "application/json"
            and literal(body.media_type),
            "extra_body": self.takes_extra_body and "extra_body",
            "timeout": "timeout",
        }
        given = [f"{name}={value}" for name, value in keywords.items() if value]
        return f"Call({', '.join([self.operation, *given])})"

    def _body(self, needs_an_object: bool) -> str:
        if not (whole := self.at("content")):
            return _dict(self.at("body"))
        name = whole[0].name
        return f"{{}} if {name} is UNSET else {name}" if needs_an_object else name


def _dict(parameters: list[Parameter]) -> str:
    return f"{{{', '.join(map(_entry, parameters))}}}"


def _entry(parameter: Parameter) -> str:
    wire = literal(parameter.argument.name)
    if parameter.argument.style == "spread":
        return f"**_styles.spread({wire}, {parameter.name})"
    return f"{wire}: {_value(parameter)}"


def _value(parameter: Parameter) -> str:
    match parameter.argument.style:
        case "plain":
            return parameter.name
        case "json":
            return f"_styles.as_json({parameter.name})"
        case separator:
            return f"_styles.joined({parameter.name}, {literal(separator)})"
