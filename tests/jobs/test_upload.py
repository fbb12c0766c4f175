import asyncio
import hashlib
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sume_client import BadRequestError, InputError, TransferError
from tests.support.orders import video
from tests.support.released import run_released


def test_one_content_has_one_url(fake, connect, socket_options, tmp_path):
    """As a path, bytes, an open file or a pipe. Another content of its size has another."""
    sume, path = connect(**socket_options), tmp_path / "Cup.PNG"
    content = os.urandom(2_500_000)
    path.write_bytes(content)
    with path.open("rb") as file:
        urls = {sume.upload(source) for source in (path, str(path), file, file)}
    assert urls == {sume.upload(content, content_type="image/png")}
    [upload] = fake.uploads
    assert (upload.filename, upload.content_type) == ("Cup.PNG", "image/png")
    assert upload.sha256 == hashlib.sha256(content).hexdigest()
    assert sume.upload(content[::-1], filename="cup.webp") not in urls


def test_a_pipe_can_be_uploaded(fake, sume):
    """It is read once, and can still be sent twice."""
    reader, writer = os.pipe()
    os.write(writer, b"a cup")
    os.close(writer)
    fake.faults.break_upload()
    with open(reader, "rb") as pipe:
        sume.upload(pipe, content_type="image/png")
    assert fake.uploads[0].sha256 == hashlib.sha256(b"a cup").hexdigest()


def test_a_broken_upload_gets_a_fresh_url(fake, connect, socket_options):
    """Until the retries run out, and then nothing is remembered."""
    sume = connect(max_retries=1, **socket_options)
    fake.faults.break_upload().html(403, on="upload", when="before").break_upload()
    with pytest.raises(TransferError, match="status 403"):
        sume.upload(b"a cup", filename="cup.png")
    assert sume.upload(b"a cup", filename="cup.png") == fake.uploads[0].public_url
    assert len({request.url for request in fake.requests if request.kind == "upload"}) == 4


def test_two_workers_end_up_with_one_url(fake, socket_options, durable_ledger):
    """Although both were uploading at once."""
    together = threading.Barrier(2, timeout=30)
    fake.faults.call(lambda _: together.wait(), on="upload", times=2)

    def work(_):
        with fake.client(ledger=durable_ledger, **socket_options) as sume:
            return sume.upload(b"a cup", filename="cup.png")

    with ThreadPoolExecutor(2) as threads:
        assert len(set(threads.map(work, range(2)))) == 1
    assert len(fake.uploads) == 2


async def test_uploads_that_wait_for_their_turn_open_no_file(fake, tmp_path):
    """A folder of thousands would otherwise pass the limit on open files."""
    paths = [tmp_path / f"{number}.png" for number in range(100)]
    for path in paths:
        path.write_bytes(path.name.encode())
    before, counts = len(os.listdir("/dev/fd")), []
    fake.faults.call(lambda _: counts.append(len(os.listdir("/dev/fd"))), on="upload", times=100)
    async with fake.async_client() as sume:
        await asyncio.gather(*map(sume.upload, paths))
    assert max(counts) - before < 50


def test_an_expired_upload_names_refresh(fake, sume):
    """And what it costs."""
    url = sume.upload(b"a cup", filename="cup.png")
    fake.expire_uploads()
    with pytest.raises(BadRequestError, match=r"refresh=True.*bought again"):
        video(sume, image_url=url)
    video(sume, image_url=sume.upload(b"a cup", filename="cup.png", refresh=True))
    assert len(fake.charges) == 1


def test_a_file_that_changes_is_not_remembered(fake, sume):
    """Its URL would stand for content that it does not hold."""
    file = io.BytesIO(b"a cup")
    fake.faults.call(lambda _: (file.seek(0), file.write(b"a mug")), on="*/generate-upload-url")
    with pytest.raises(TransferError, match="changed"):
        sume.upload(file, filename="cup.png")
    sume.upload(b"a cup", filename="cup.png")
    assert fake.uploads[-1].sha256 == hashlib.sha256(b"a cup").hexdigest()


def test_an_upload_url_must_be_secure(fake, connect):
    """The file does not go out in the clear."""
    sume = connect(max_retries=1)
    change = {"upload_url": "http://media.test/a"}
    fake.faults.rewrite(
        lambda reply: reply["data"].update(change), on="*/generate-upload-url", rate=1
    )
    with pytest.raises(TransferError, match="https"):
        sume.upload(b"a cup", filename="cup.png")
    assert {request.method for request in fake.requests} == {"POST"}


def test_a_source_that_cannot_be_uploaded_is_refused(fake, sume, tmp_path):
    """It is refused before any request."""
    with (tmp_path / "huge.mp4").open("wb") as sparse:
        sparse.truncate(2**31 + 1)
    for source, cause in [
        (tmp_path / "missing.png", "No such file"),
        (tmp_path / "huge.mp4", "2 GiB"),
        ("https://media.test/cup.png?signature=1", "^upload takes a local file"),
        (b"", "1 byte"),
        (b"a cup", "content_type="),
        (io.StringIO("a cup"), "'rb'"),
    ]:
        with pytest.raises(InputError, match=cause):
            sume.upload(source)
    assert fake.requests == []


class OnlyRead:
    def __init__(self, content):
        self.read = io.BytesIO(content).read


def test_a_stream_that_has_only_read_can_be_uploaded(fake, sume):
    """It is uploaded like any other."""
    sume.upload(OnlyRead(b"a cup"), content_type="image/png")
    assert fake.uploads[0].sha256 == hashlib.sha256(b"a cup").hexdigest()


def test_a_stream_that_cannot_be_read_gets_a_clear_error(fake, sume, tmp_path, monkeypatch):
    """Each error names the cause, and nothing is sent."""

    class Async:
        async def read(self, size):
            return b""

    class Endless:
        read = staticmethod(bytes)

    monkeypatch.setattr("sume_client.overrides.jobs.upload.MAX_BYTES", 2**21)
    with (tmp_path / "a.png").open("wb") as write_only:
        closed = io.BytesIO(b"a cup")
        closed.close()
        for source, cause in [
            (closed, "closed file"),
            (write_only, "'rb'"),
            (Async(), "async read"),
            (Endless(), "is larger"),
            (None, "a path, bytes"),
            ("data:image/png;base64," + "A" * 9999, "^upload does not take a data: URL"),
        ]:
            with pytest.raises(InputError, match=cause):
                sume.upload(source, content_type="image/png")
    assert fake.requests == []


@pytest.mark.parametrize(
    ("name", "sent"),
    [(b"caf\xe9.png", "caf_.png"), (b"data:1.png", "data:1.png"), (b"a#1?.PNG", "a#1?.PNG")],
)
def test_a_file_with_an_odd_name_can_be_uploaded(fake, sume, tmp_path, monkeypatch, name, sent):
    """The type still comes from the extension, for a path and for an open file."""
    monkeypatch.chdir(tmp_path)
    with open(name, "w+b", buffering=0) as file:
        file.write(b"a cup")
        sume.upload(os.fsdecode(name))
        sume.upload(file, refresh=True)
    assert [(each.filename, each.content_type) for each in fake.uploads] == [
        (sent, "image/png")
    ] * 2


def test_a_corrected_content_type_gets_its_own_url(fake, connect, socket_options):
    """Each type then keeps its URL, and a refresh replaces only that one."""
    sume = connect(**socket_options)

    def urls():
        return [sume.upload(b"a cup", content_type=kind) for kind in ("image/jpeg", " Image/PNG")]

    wrong, right = urls()
    assert urls() == [wrong, right] == [upload.public_url for upload in fake.uploads]
    assert fake.uploads[1].content_type == "image/png"
    fresh = sume.upload(b"a cup", filename="cup.png", refresh=True)
    assert urls() == [wrong, fresh] and fresh != right


def test_machines_that_guess_different_types_share_a_url(sume, monkeypatch):
    """Python versions and systems disagree about .wav, and that must not buy anything again."""
    urls = set()
    for guess in ("audio/x-wav", "audio/vnd.wave"):
        monkeypatch.setattr("mimetypes.guess_type", lambda name, guess=guess: (guess, None))
        urls.add(sume.upload(b"a song", filename="song.wav"))
    assert len(urls) == 1


def test_an_upload_by_the_released_client_keeps_its_url(fake, socket_options, sqlite_ledger):
    """Its record has no type, so it serves every type until it is refreshed."""
    script = """
        import sys
        key, url, ledger = sys.argv[1:]
        with sume_client.Sume(api_key=key, base_url=url, ledger=ledger) as sume:
            print(sume.upload(b"a cup", content_type="image/png"))
    """
    old = run_released(script, fake.api_key, socket_options["base_url"], sqlite_ledger)
    with fake.client(ledger=sqlite_ledger, **socket_options) as sume:
        for kind in ("image/png", "image/jpeg"):
            assert sume.upload(b"a cup", content_type=kind) == old
        fresh = sume.upload(b"a cup", content_type="image/jpeg", refresh=True)
        assert sume.upload(b"a cup", content_type="image/jpeg") == fresh != old
