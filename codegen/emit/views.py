"""What the templates print for a method, a model and a resource."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from openapi_python_client.parser.openapi import Endpoint
from openapi_python_client.parser.properties import ModelProperty

from codegen import layout, words
from codegen.document import CAP_FIELD, Json
from codegen.emit.library import Spelling, types_by_name
from codegen.emit.text import literal
from codegen.errors import CodegenError
from codegen.layout import DROPPED_NOTE, Value
from codegen.shapes import allows_null

_CAP_DOC = "The most that this call may cost, in US dollars. "
_MAY_BE_FREE_DOC = (
    "It may cost money. Pass a spend cap, or `paid=False` if you know that it is free."
)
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

    def __init__(self, method: str, path: str, operation: Json, parsed: Endpoint) -> None:
        self.route = f"{method} {path}"
        self.dotted: str = operation["operationId"]
        self.name = self.dotted.rpartition(".")[2]
        #: The module that has its `build` function, and the package that holds that module.
        self.module = str(parsed.name)
        self.package = f"sume_client._api.{parsed.tags[0]}"
        self.metadata = layout.extension(operation)
        self.paid: bool = self.metadata["paid"]
        self.may_be_free: bool = self.metadata.get("may_be_free", False)
        self.pages: Json | None = self.metadata["pages"]
        self.reply: str = self.metadata["reply"]

        self._method, self._path, self._operation = method, path, operation
        self._body: Json = operation.get("requestBody", {})
        self._reply_type = parsed.responses.patterns[0].prop
        arguments = layout.arguments(operation)
        self._types = types_by_name(arguments, parsed.query_parameters)
        self.arguments = sorted(arguments, key=lambda each: not each.required)
        if self.may_be_free and "paid" in self._types:
            raise CodegenError(
                f"{self.dotted} has an argument called `paid`, so callers cannot say that it is "
                f"free. Give {self.route} a rule in codegen/overlay.yaml."
            )

    # The signature

    def annotation(self, argument: Value, spelling: Spelling) -> str:
        file = "Content" if argument.location == "content" else "FilePart"
        return replace(spelling, mapping="Mapping", file=file).write(self._types[argument.name])

    def returned(self, spelling: Spelling) -> str:
        """Return the type of the reply, or of one item if the reply has pages."""
        if self.reply in _PLAIN_REPLIES and not self.pages:
            return _PLAIN_REPLIES[self.reply]
        return spelling.write(self._reply_type)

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
        if self.paid:
            facts.append(_MAY_BE_FREE_DOC if self.may_be_free else "Paid.")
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
        flags = [f"{flag}=True" for flag in layout.FLAGS if self.metadata.get(flag)]
        return f"Operation({', '.join([literal(self._method), literal(self._path), *flags])})"

    @property
    def call(self) -> str:
        headers = [_entry(each) for each in self.at("header")]
        if cookies := self.at("cookie"):
            headers.append(f"'Cookie': _encoding.cookies({_dict(cookies)})")
        if self.reply in ("text", "stream") and (self.may_be_free or not self.paid):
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
        if whole[0].required:
            return name
        absent = "is UNSET" if allows_null(whole[0].schema) else "in (None, UNSET)"
        return f"{'{}' if self._body['required'] else 'UNSET'} if {name} {absent} else {name}"


def _dict(arguments: list[Value]) -> str:
    return f"{{{', '.join(map(_entry, arguments))}}}"


def _entry(argument: Value) -> str:
    if layout.extension(argument.node).get("style") == "spread":
        return f"**_encoding.spread({literal(argument.wire_name)}, {argument.name})"
    return f"{literal(argument.wire_name)}: {_value(argument)}"


def _value(argument: Value) -> str:
    match layout.extension(argument.node).get("style"):
        case None:
            return argument.name
        case "json":
            return f"_encoding.as_json({argument.name})"
        case separator:
            return f"_encoding.joined({argument.name}, {literal(separator)})"


class ModelView:
    """A TypedDict for a request, or an attrs class for a reply."""

    def __init__(self, name: str, schema: Json, parsed: ModelProperty) -> None:
        self.name = name
        self.module = parsed.class_info.module_name
        self.description: str = schema.get("description", "")
        self.is_input = layout.is_input(schema)
        self.aliases: list[str] = layout.extension(schema).get("aliases", [])
        self.fields = layout.fields(schema)
        self._types = types_by_name(self.fields, parsed.optional_properties or ())

    def annotation(self, value: Value, spelling: Spelling) -> str:
        mapping = "Mapping" if self.is_input else "dict"
        return replace(spelling, mapping=mapping).write(self._types[value.name])

    @property
    def wire_names(self) -> dict[str, str]:
        return {each.name: each.wire_name for each in self.fields if each.name != each.wire_name}

    @property
    def keys_are_identifiers(self) -> bool:
        """Whether a TypedDict, whose keys are the names in the request, can use class syntax."""
        return all(
            key.isascii() and key.isidentifier() and key[0].islower() and key not in words.FIELDS
            for key in (each.wire_name for each in self.fields)
        )


@dataclass
class ResourceView:
    """A class of methods. A group is a top-level resource with everything under it."""

    dotted: str
    class_name: str
    #: The package that defines the class.
    package: str
    children: dict[str, ResourceView] = field(default_factory=dict)
    methods: list[MethodView] = field(default_factory=list)

    def spelling(self, usual: Spelling) -> Spelling:
        """A member called `list` hides the built-in type from the annotations in its class."""
        members = {*self.children, *(method.name for method in self.methods)}
        return replace(usual, sequence="builtins.list") if "list" in members else usual

    def walk(self) -> Iterator[ResourceView]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def build_groups(methods: list[MethodView]) -> dict[str, ResourceView]:
    """Return the resources that are attributes of the client."""
    root = ResourceView("", "", "")
    taken: set[str] = set()
    for method in methods:
        resource = root
        for name in method.dotted.split(".")[:-1]:
            if name not in resource.children:
                dotted = f"{resource.dotted}.{name}".lstrip(".")
                # Async classes get the prefix `Async`, so the class for `/async/jobs` would collide
                # with the async class for `/jobs`.
                stem = words.pascal(dotted)
                stem = f"The{stem}" if stem.startswith("Async") else stem
                class_name = words.claim_class(f"{stem}Resource", taken)
                resource.children[name] = ResourceView(dotted, class_name, method.package)
            resource = resource.children[name]
        resource.methods.append(method)
    return root.children


def shortcuts(groups: dict[str, ResourceView]) -> dict[str, ResourceView]:
    """Return the resources under `sume.sume` that the client also has, such as `sume.remix`."""
    nested = groups[words.SHORTCUT_GROUP].children if words.SHORTCUT_GROUP in groups else {}
    taken = words.CLIENT_MEMBERS.union(groups)
    return {name: resource for name, resource in nested.items() if name not in taken}
