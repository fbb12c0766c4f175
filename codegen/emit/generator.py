"""
Runs openapi-python-client, which walks the normalized document and writes the package.

It renders `templates/` in place of its own templates. Its template API is not stable, so
`pyproject.toml` pins its exact version.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path

from jinja2 import StrictUndefined
from openapi_python_client import Project
from openapi_python_client.config import Config, ConfigFile, MetaType
from openapi_python_client.parser import GeneratorData
from openapi_python_client.parser.errors import GeneratorError
from openapi_python_client.parser.properties import ModelProperty

from codegen import layout
from codegen.emit import text
from codegen.emit.library import LibraryInput, Spelling, model_name
from codegen.emit.tables import argument_schemas, null_rules
from codegen.emit.views import MethodView, ModelView, build_groups, shortcuts
from codegen.errors import CodegenError

PACKAGE = "sume_client"
TEMPLATES = Path(__file__).parents[1] / "templates"

# The library deep-copies each operation with every model that it can reach. With many linked
# models that is slow and overflows the stack. It never changes the copied models, so share them.
setattr(ModelProperty, "__deepcopy__", lambda model, memo: model)  # noqa: B010


class Generator:
    """Reads nothing but the normalized document at `source`, and writes to `root/sume_client`."""

    def __init__(self, source: Path, root: Path) -> None:
        self.document = layout.load(source.read_bytes())
        self._package = root / PACKAGE
        library_input = LibraryInput(self.document)
        options = ConfigFile(
            package_name_override=PACKAGE,
            literal_enums=True,
            class_overrides=library_input.class_overrides,
            use_path_prefixes_for_title_model_names=False,
            post_hooks=[],
        )
        config = Config.from_sources(options, MetaType.NONE, source, "utf-8", False, self._package)
        parsed = GeneratorData.from_dict(library_input.document, config=config)
        if isinstance(parsed, GeneratorError):
            raise _library_failure(parsed)
        collections = parsed.endpoint_collections_by_tag.values()
        # The library's own command only prints a warning, and leaves out what the warning is about.
        _fail_on([*parsed.errors, *(error for each in collections for error in each.parse_errors)])

        objects = {str(model.class_info.name): model for model in parsed.models}
        self.spelling, schemas = Spelling(objects), layout.models(self.document)
        self.models = {
            class_name: ModelView(name, schemas[name], model)
            for class_name, model in objects.items()
            if (name := model_name(model))
        }
        endpoints = [endpoint for each in collections for endpoint in each.endpoints]
        methods = (MethodView(*library_input.operations[each.name], each) for each in endpoints)
        self.methods = sorted(methods, key=lambda method: method.dotted)
        self.groups = build_groups(self.methods)

        self._project = Project(openapi=parsed, config=config, custom_template_path=TEMPLATES)
        self._project.env.undefined = StrictUndefined
        self._project.env.filters.update({each.__name__: each for each in text.FILTERS})
        self._project.env.globals.update(
            document=self.document,
            methods={method.module: method for method in self.methods},
            models=self.models,
            groups=self.groups,
            default_spelling=self.spelling,
            shortcuts=shortcuts(self.groups),
        )

    def write_package(self) -> None:
        # The library prints its progress, and our standard output is for the drift report.
        with contextlib.redirect_stdout(io.StringIO()):
            _fail_on(self._project.build())
        self._check_every_operation_was_written()

        # The library always writes some files that we do not need. Their templates are empty.
        for path in list(self._package.rglob("*.py")):
            if not path.stat().st_size:
                path.unlink()
        # The library does not let us choose these two names. Rename them, to make them private.
        (self._package / "api").rename(self._package / "_api")
        (self._package / "client.py").rename(self._package / "_client.py")

        for name in ("_routes.py", "_snapshot.py", "__main__.py"):
            self.write(name, self.render(f"{name.replace('_', '')}.jinja"))
        self.write("_arguments.json", argument_schemas(self.document))
        self.write("_nulls.json", null_rules(self.document))
        self.write("py.typed", "")

    def render(self, template: str, **context: object) -> str:
        return self._project.env.get_template(template).render(**context)

    def write(self, name: str, content: str) -> None:
        (self._package / name).write_bytes(content.encode())

    def _check_every_operation_was_written(self) -> None:
        """The library gives no warning when one operation's module overwrites another's."""
        expected = len(list(layout.operations(self.document)))
        written = sum(path.stem != "__init__" for path in self._package.glob("api/*/*.py"))
        if written != expected:
            raise CodegenError(
                f"openapi-python-client wrote {written} of {expected} operations. "
                "This is a bug in codegen/emit/library.py."
            )


def _fail_on(errors: Sequence[GeneratorError]) -> None:
    if errors:
        raise _library_failure(errors[0])


def _library_failure(error: GeneratorError) -> CodegenError:
    detail = text.one_line(f"{error.header} {error.detail}")
    return CodegenError(f"openapi-python-client cannot use {layout.FILE}: {detail}")
