"""Escapes a document's text for source code and Markdown, so that it stays plain text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable

WIDTH = 100


def literal(value: object) -> str:
    """Write a Python literal in ASCII, so that a reviewer can see invisible characters."""
    return ascii(value)


def or_none(annotation: str) -> str:
    is_allowed = annotation in ("Any", "None") or annotation.endswith(" | None")
    return annotation if is_allowed else f"{annotation} | None"


def or_unset(annotation: str) -> str:
    """Add `Unset` to an annotation. `None` stays last in a union."""
    if annotation == "Any":
        return annotation
    members = annotation.removesuffix(" | None")
    return "Unset | None" if members == "None" else f"{members} | Unset{annotation[len(members) :]}"


def one_line(text: str) -> str:
    """Collapse white space, and drop control characters, direction marks and lone surrogates."""
    return " ".join("".join(c for c in text if c.isprintable() or c.isspace()).split())


def docstring(text: str, indent: int, arguments: Iterable[tuple[str, str]] = ()) -> str:
    """Return a docstring whose lines after the first are indented."""
    width = WIDTH - indent - len('"""') * 2
    paragraphs = [
        [line for each in paragraph.splitlines() for line in _wrap(each, width)]
        for paragraph in re.split(r"\n\s*\n", text)
    ]
    if entries := [(name, about) for name, about in arguments if one_line(about)]:
        lines = (
            line for name, about in entries for line in _wrap(f"{name}: {about}", width - 8, 4)
        )
        paragraphs.append(["Args:", *(f"    {line}" for line in lines)])
    body = "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
    # Escaped after wrapping, so that no escape is broken in two.
    body = re.sub(r'\\|"(?="|\Z)', r"\\\g<0>", body)
    if "\n" not in body:
        return f'"""{body}"""'
    return '"""' + textwrap.indent(f'\n{body}\n"""', " " * indent)


def markdown(text: str) -> str:
    """Escape text as one line that cannot start a block, tag, link or cell. Keep code spans."""
    pieces = re.split(r"((?<![`\\])`[^`|\\]+`(?!`))", one_line(text))
    line = "".join(
        piece if index % 2 else re.sub(r"[\\`*<>\[\]|~@]", r"\\\g<0>", piece)
        for index, piece in enumerate(pieces)
    )
    return re.sub(r"^[#+=-]", r"\\\g<0>", line)


def code_span(text: str) -> str:
    return "`" + one_line(text).replace("`", "'") + "`"


def docstring_as_markdown(text: str) -> str:
    """Write one of our own docstrings as Markdown. Its `Args:` become a list."""

    def as_list(section: re.Match[str]) -> str:
        items = re.sub(r"(?m)^    (\*{0,2}\w[\w, ]*):", r"- `\1`:", section[2])
        return f"{section[1]}:\n\n" + re.sub(r"(?m)^ +", "  ", items)

    text = re.sub(r"(?m)^(Args|Attributes|Raises):\n((?:    .*\n?)+)", as_list, text)
    # The docs' tests run every block that is marked `python`, and these are only fragments.
    return text.replace("```python", "```py")


#: What the templates can use.
FILTERS = (literal, or_none, or_unset, docstring, docstring_as_markdown, markdown, code_span)


def _wrap(text: str, width: int, hanging: int = 0) -> list[str]:
    lines = textwrap.wrap(
        one_line(text), width, subsequent_indent=" " * hanging, break_on_hyphens=False
    )
    # `textwrap` leaves a space at the end of a full line if the next word has to be broken.
    return [line.rstrip() for line in lines]
