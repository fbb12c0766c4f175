"""openapi-python-client: it parses the normalised document, and renders our templates."""

from __future__ import annotations

from collections.abc import Container, Hashable
from dataclasses import dataclass
from pathlib import Path

from jinja2 import StrictUndefined
from openapi_python_client import Project
from openapi_python_client.config import Config, ConfigFile, MetaType
from openapi_python_client.parser import GeneratorData
from openapi_python_client.parser.errors import GeneratorError
from openapi_python_client.parser.properties import LiteralEnumProperty, ModelProperty
from openapi_python_client.parser.properties.const import ConstProperty
from openapi_python_client.parser.properties.file import FileProperty
from openapi_python_client.parser.properties.list_property import ListProperty
from openapi_python_client.parser.properties.protocol import PropertyProtocol
from openapi_python_client.parser.properties.union import UnionProperty

from codegen.emit import text
from codegen.emit.components import CLASS_NAME, Components
from codegen.errors import Refusal
from codegen.names.catalogue import Catalogue

TEMPLATES = Path(__file__).parents[1] / "templates"


@dataclass(frozen=True)
class Scope:
    """How types are spelled at one place in the output."""

    mapping: str = "dict"
    sequence: str = "list"
    file: str = "FilePart"
    #: Models of other modules are reached through the lazy package, with this prefix.
    prefix: str = "_models."
    local: Container[str] = ()


class Generator:
    def __init__(self, catalogue: Catalogue) -> None:
        self._components = Components(catalogue)
        config = Config.from_sources(
            ConfigFile(literal_enums=True, package_name_override="sume_client"),
            MetaType.NONE,
            document_source="normalised",
            file_encoding="utf-8",
            overwrite=False,
            output_path=Path("sume_client"),
        )
        data = GeneratorData.from_dict(self._components.document(), config=config)
        if isinstance(data, GeneratorError):
            raise _bug(data)
        # The generator's own command passes over a warning, and drops what the warning is about.
        if data.errors:
            raise _bug(data.errors[0])
        self._parsed = {str(model.class_info.name): model for model in data.models}
        self._env = Project(openapi=data, config=config, custom_template_path=TEMPLATES).env
        self._env.undefined = StrictUndefined
        self._env.filters.update(
            literal=text.literal,
            or_unset=text.or_unset,
            docstring=text.docstring,
            markdown=text.markdown,
            code_span=text.code_span,
        )

    def render(self, template: str, **context: object) -> str:
        return self._env.get_template(template).render(**context)

    def properties(self, thing: Hashable) -> dict[str, PropertyProtocol]:
        """Return the fields of a model, or the arguments of a method, by their Python names."""
        model = self._parsed[self._components.name(thing)]
        parsed = [*(model.required_properties or ()), *(model.optional_properties or ())]
        return {prop.name.get_untrusted_value(): prop for prop in parsed}

    def annotation(self, prop: PropertyProtocol, scope: Scope) -> str:
        match prop:
            case UnionProperty():
                members = (self.annotation(inner, scope) for inner in prop.inner_properties)
                return " | ".join(dict.fromkeys(members))
            case ListProperty():
                return f"{scope.sequence}[{self.annotation(prop.inner_property, scope)}]"
            case LiteralEnumProperty():
                return f"Literal[{', '.join(map(text.literal, sorted(prop.values)))}]"
            case ConstProperty():
                return f"Literal[{text.literal(prop.value.raw_value)}]"
            case FileProperty():
                return scope.file
            case ModelProperty():
                return self._object(self._parsed[prop.class_info.name], scope)
        return prop.get_type_string(no_optional=True).as_unembedded_code()

    def _object(self, model: ModelProperty, scope: Scope) -> str:
        name: str | None = (model.data.model_extra or {}).get(CLASS_NAME)
        if name is not None:
            return name if name in scope.local else scope.prefix + name
        values = model.additional_properties
        return f"{scope.mapping}[str, {self.annotation(values, scope) if values else 'Any'}]"


def _bug(error: GeneratorError) -> Refusal:
    detail = text.one_line(f"{error.header} {error.detail}")
    return Refusal(f"openapi-python-client refused the normalised document, our fault: {detail}")
