"""Runs the demo and draws its output as docs/demo.svg: `python -m tests.demo.picture`."""

import io
import os
import subprocess
import sys

from tests.support.environments import ROOT

PICTURE = ROOT / "docs" / "demo.svg"
COMMAND = "$ sume-client demo"

# Rich's own template loads a font from the web. This one uses the reader's monospace font.
TEMPLATE = """\
<svg viewBox="0 0 {width} {height}" width="{width}" role="img" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font: {char_height}px Menlo, "DejaVu Sans Mono", Consolas, monospace }}
{styles}
</style>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">
{matrix}
</g>
<defs>
{lines}
</defs>
</svg>
"""


def draw():
    from rich.console import Console
    from rich.terminal_theme import MONOKAI
    from rich.text import Text

    demo = subprocess.run(
        [sys.executable, "-m", "sume_client", "demo"],
        env={**os.environ, "FORCE_COLOR": "1", "NO_COLOR": ""},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    console = Console(record=True, width=76, file=io.StringIO())
    console.print(Text(COMMAND, style="bold"), Text.from_ansi(demo.stdout.rstrip()), sep="\n")
    svg = console.export_svg(title="", theme=MONOKAI, code_format=TEMPLATE, unique_id="demo")
    PICTURE.write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    draw()
