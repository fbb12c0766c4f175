"""Where the document comes from, and in what form. Every server here is on loopback."""

import gzip
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from ruamel.yaml import YAML

from codegen import document
from codegen.cli import main
from tests.codegen.documents import document as build
from tests.codegen.documents import merge, named_api, obj, operation
from tests.codegen.projects import NOWHERE

SPEC = merge(build({"GET /v1/voices": operation(obj(né={"enum": ["no", "16:9", "2026-01-01"]}))}))
TEXT = json.dumps(SPEC, indent=1, ensure_ascii=False)


def as_yaml(value):
    yaml, stream = YAML(), io.StringIO()
    yaml.dump(value, stream)
    # As people write it: status codes and dates without quotes.
    return stream.getvalue().replace("'200':", "200:").replace("'2026-01-01'", "2026-01-01")


def with_schema(text):
    return TEXT.replace('"enum": [\n', f'"allOf": [{text}], "enum": [\n', 1).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = {
            "/moved": (302, {"Location": "/spec"}, b""),
            "/spec": (200, {"Content-Type": "text/plain"}, TEXT.encode()),
            "/down": (503, {}, b"Try later"),
            "/login": (200, {"Content-Type": "application/json"}, b"<!doctype html><p>Sign in"),
            "/cut": (200, {"Content-Length": "99999"}, TEXT[:100].encode()),
            "/bomb": (200, {"Content-Encoding": "gzip"}, gzip.compress(b" " * 5000)),
        }[self.path.partition("?")[0]]
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def host():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def refused(project, capsys):
    """Run the command, which must fail with one message and leave the tree as it was."""

    def refused(*arguments):
        before = project.contents()
        assert main([str(each) for each in arguments], project.tree) == 1
        assert project.contents() == before
        (message,) = [line for line in capsys.readouterr().err.splitlines() if line[0] != "["]
        assert message.endswith("Nothing was changed.")
        return message

    return refused


@pytest.mark.parametrize(
    "content",
    [
        ("\ufeff" + TEXT).encode(),
        TEXT.replace("\n", "\r\n").encode(),
        f"\n  {TEXT}  \n\n".encode(),
        as_yaml(SPEC).encode(),
        ("\ufeff---\n" + as_yaml(SPEC)).replace("\n", "\r\n").encode(),
    ],
    ids=["BOM", "CRLF", "spaces", "YAML", "YAML from Windows"],
)
def test_every_way_of_saving_gives_one_snapshot(content, tmp_path):
    """The file's suffix plays no part."""
    (path := tmp_path / "SPEC.TXT").write_bytes(content)
    assert document.dump(document.load(document.read(f" {path} ").content)) == document.dump(SPEC)


def test_the_live_document_replaces_the_snapshot(project, host, monkeypatch, capsys):
    """It is fetched by default, and its URL is recorded without its secrets."""
    monkeypatch.setenv("SUME_OPENAPI_URL", f"http://me:hunter2@{host}/moved?token=hunter2")
    assert main([], project.tree) == 0
    output = capsys.readouterr()
    assert "`GET /v1/voices` (`voices.list`)" in output.out
    assert "Importing every module" in output.err
    assert project.tree.snapshot() == SPEC
    script = "from sume_client._snapshot import *; print(SOURCE, RECONSTRUCTION)"
    assert project.passes("-c", script).split() == [f"http://{host}/moved", "False"]
    assert "hunter2" not in str(project.contents()["codegen/names.lock"]) + str(output)
    assert main(["--offline", "--check"], project.tree) == 0


def test_an_unreachable_host_falls_back_to_the_snapshot(project, capsys):
    """The client is generated, with a warning at the start and at the end."""
    (routes := project.root / "sume_client" / "_routes.py").unlink()
    assert main([], project.tree) == 0
    lines = capsys.readouterr().err.splitlines()
    assert lines[2].startswith(f"WARNING: Cannot reach {NOWHERE}")
    assert "NOT from Sume's live document" in lines[-2]
    assert routes.exists()


def test_a_named_source_has_no_fallback(refused, tmp_path):
    """`--spec` gives that document or an error."""
    assert "Cannot reach" in refused("--spec", NOWHERE)
    assert "No such file" in refused("--spec", tmp_path / "missing.json")


@pytest.mark.parametrize(
    ("path", "message"), [("down", "answered 503"), ("login", "HTML"), ("cut", "download from")]
)
def test_a_host_that_answers_badly_has_no_fallback(refused, host, monkeypatch, path, message):
    """It was reached, so the snapshot would hide a real problem."""
    monkeypatch.setenv("SUME_OPENAPI_URL", f"http://{host}/{path}")
    assert message in refused()


BAD = {
    "HTML or XML page": b"\n<!DOCTYPE html><html></html>",
    "may be truncated": TEXT[:2000].encode(),
    "is empty": b" \n",
    "not UTF-8": TEXT.encode("utf-16"),
    "Unpack it": gzip.compress(TEXT.encode()),
    "Swagger 2": b'{"swagger": "2.0", "paths": {}}',
    "no `openapi` field": b'{"error": {"code": "unauthorized"}}',
    "not OpenAPI": b"Service unavailable",
    "only 3.x": b"openapi: 4.0.0",
    "no paths": b"openapi: 3.1.0",
    "YAML at line 2": b"openapi: 3.1.0\n\tpaths: {}",
    "could not determine a constructor": b"a: !!python/name:os.getcwd ''",
    "remote $ref, 'pets.yaml#/Pet'": with_schema('{"$ref": "pets.yaml#/Pet"}'),
    f"remote $ref, '{NOWHERE}'": with_schema(json.dumps({"$ref": NOWHERE})),
    "more than 128 levels": with_schema('{"items":' * 150 + "{}" + "}" * 150),
    "nested more than": b"[" * 100_000,
    "levels deep": b"a: &a [*a]",
    "expands to more than": b"a0: &a0 {k: 1}\n"
    + b"".join(b"a%d: &a%d {<<: [*a%d, *a%d]}\n" % (n + 1, n + 1, n, n) for n in range(40)),
    "needs: GET /v1/jobs/{id}/result.": TEXT.replace("}/result", "}/output").encode(),
    "`generation_spend_cap_usd` in POST /v1/agent": TEXT.replace("_cap_usd", "_cap").encode(),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_document_leaves_the_tree_as_it_was(refused, tmp_path, message):
    """One message names the cause."""
    (path := tmp_path / "spec.json").write_bytes(BAD[message])
    assert message in refused("--spec", path)


def test_a_ref_in_an_example_is_only_data():
    """It is not a remote reference."""
    assert named_api(document.load(with_schema('{"example": {"$ref": "pets.yaml"}}'))).notes == []


def test_an_oversized_document_is_refused(refused, tmp_path, host, monkeypatch):
    """The limit holds for a file, and for a download after it is unpacked."""
    with (path := tmp_path / "spec.json").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    assert "limit of 64 MB" in refused("--spec", path)
    monkeypatch.setattr(document, "MAX_BYTES", 4000)
    assert "larger than the limit" in refused("--spec", f"http://{host}/bomb")
