"""Scratch copies of the project, so that no test regenerates the real one."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from codegen import layout
from codegen.document import Source
from codegen.emit.reference import REFERENCE
from codegen.pipeline import LOCK, SNAPSHOT, Tree, regenerate

ROOT = Tree().root
#: Nothing listens here, so no run that a test starts can reach Sume.
NOWHERE = "http://127.0.0.1:1/openapi.json"


class Project:
    def __init__(self, root, *extras, source=ROOT):
        self.root = Path(root)
        self.tree = Tree(self.root)
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        for name in ("codegen", "overrides", "sume_client", "docs", *extras):
            shutil.copytree(source / name, self.root / name, symlinks=True, ignore=ignored)
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(source / name, self.root)

    def regenerate(self, document):
        """Run the pipeline in this process, and return its report."""
        source = Source(json.dumps(document).encode(), "a test")
        return regenerate(self.tree, source).report

    def start(self, *arguments, **variables):
        """Start Python in the copy, whose packages then come before the real ones."""
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self.root,
            env={**os.environ, "SUME_OPENAPI_URL": NOWHERE, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def python(self, *arguments, **variables):
        with self.start(*arguments, **variables) as process:
            output = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    def passes(self, *arguments, **variables):
        done = self.python(*arguments, **variables)
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done.stdout

    def contents(self):
        """Every file and link, to show what a run did not change."""
        return {
            path.relative_to(self.root).as_posix(): (
                path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
            )
            for path in self.root.rglob("*")
            if "__pycache__" not in path.parts
        }

    def outputs(self):
        """Just the files that a run writes."""
        names = ("sume_client/", REFERENCE, SNAPSHOT, LOCK, layout.FILE)
        return {name: each for name, each in self.contents().items() if name.startswith(names)}

    @contextmanager
    def imported(self):
        """Make `sume_client` mean this copy for a while."""

        def unload():
            ours = [name for name in sys.modules if name.partition(".")[0] == "sume_client"]
            return {name: sys.modules.pop(name) for name in ours}

        real = unload()
        sys.path.insert(0, str(self.root))
        try:
            package = importlib.import_module("sume_client")
            assert Path(package.__file__).is_relative_to(self.root)
            yield package
        finally:
            sys.path.remove(str(self.root))
            unload()
            sys.modules.update(real)
