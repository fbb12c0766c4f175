"""The reference describes the hand-written API, from its source."""

import dataclasses
import importlib
import inspect
import re
import textwrap

import pytest

import sume_client
from codegen import layout
from codegen.emit.generator import Generator
from codegen.emit.reference import Definition, HandwrittenApi, render_reference
from codegen.emit.text import docstring_as_markdown
from codegen.errors import CodegenError
from codegen.pipeline import Tree


@pytest.fixture(scope="module")
def sections(tmp_path_factory, staged_overrides):
    """The text under each third-level heading, by the name in that heading."""
    tree = Tree()
    generator = Generator(tree.root / layout.FILE, tmp_path_factory.mktemp("unused"))
    reference = render_reference(generator, tree.exports(), staged_overrides)
    return dict(re.findall(r"(?ms)^### `([\w.]+)`$(.*?)(?=^###? |\Z)", reference))


@pytest.fixture
def describe(tmp_path):
    def describe(name, **modules):
        (folder := tmp_path / "overrides").mkdir()
        for module, source in modules.items():
            (folder / f"{module}.py").write_text(textwrap.dedent(source))
        return HandwrittenApi(folder, {"Exported"}).describe(f"main.{name}", name)

    return describe


def test_every_export_has_a_section(sections):
    """Those of the package, and of its LangGraph and testing modules."""
    names = {name for each in Tree().exports() for name in importlib.import_module(each).__all__}
    assert names - sections.keys() == {"models"}


@pytest.mark.parametrize("name", ["Receipt", "Result", "Claim", "Spend", "Ledger", "Sume"])
def test_every_member_of_a_class_is_listed(sections, name):
    """Fields and properties are rows of a table, and methods have headings."""
    cls = getattr(sume_client, name)
    cls = cls.__base__ if name == "Sume" else cls  # The generated methods have their own sections.
    members = set(dir(cls)) - set(dir(tuple))
    members |= {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for member in (each for each in members if not each.startswith("_")):
        is_method = inspect.isroutine(getattr(cls, member, None))
        assert (f"#### `{name}.{member}`" if is_method else f"| `{member}` |") in sections[name]


def test_a_class_is_read_without_importing_it(describe):
    """With its comments, its properties, and the members of a base that is not exported."""
    base = '''
        import a_package_that_is_missing
        class _Base:
            #: In US
            #: dollars.
            cost: "Decimal"
            _hidden: int
            def __init__(self, a: int, /, *more: str, b: str = "x", **rest: int) -> None:
                """Make one."""
                self.b = b
            @property
            def done(self) -> bool:
                """Whether it has ended."""
    '''
    main = '''
        from .base import _Base
        class Thing(_Base, Exported):
            """A thing."""
            async def wait(self) -> None:
                """Wait."""
    '''
    thing = describe("Thing", base=base, main=main)
    assert thing.code == "Thing(a: int, /, *more: str, b: str = 'x', **rest: int)"
    assert (thing.doc, thing.bases) == ("A thing.\n\nMake one.", ["Exported"])
    assert thing.fields == [
        Definition("cost", "Decimal", "In US dollars."),
        Definition("b", "str", ""),
        Definition("done", "bool", "Whether it has ended."),
    ]
    assert thing.methods == [Definition("wait", "async wait() -> None", "Wait.")]


@pytest.mark.parametrize("source", ["Other = 1", "def ("])
def test_an_export_that_cannot_be_read_is_refused(describe, source):
    """The message names the module."""
    with pytest.raises(CodegenError, match=r"has no `main\.Thing`"):
        describe("Thing", main=source)


def test_the_arguments_in_a_docstring_become_a_list():
    """A description that runs over several lines stays one item."""
    docstring = "Do it.\n\nArgs:\n    cap: The most\n        to pay.\n    **rest: Others."
    expected = "Do it.\n\nArgs:\n\n- `cap`: The most\n  to pay.\n- `**rest`: Others."
    assert docstring_as_markdown(docstring) == expected
