import hashlib
import io
from types import SimpleNamespace

import httpx
import pytest

from sume_client import Artifact, InputError, TransferError
from tests.support.orders import video


@pytest.fixture
def artifact(sume):
    return video(sume).wait().output


def is_whole(path, artifact):
    return hashlib.sha256(path.read_bytes()).hexdigest() == artifact.checksum_sha256


@pytest.mark.parametrize("redirect", [True, False])
def test_two_jobs_share_a_folder(fake, connect, socket_options, tmp_path, redirect):
    """Both are called video.mp4 at Sume, and neither replaces the other."""
    fake.artifacts_redirect, fake.artifact_bytes = redirect, 2_500_000
    sume = connect(**socket_options)
    outputs = [video(sume, take=take).wait().output for take in range(2)]
    paths = [sume.download(output, tmp_path / "new/out") for output in outputs]
    assert sorted((tmp_path / "new/out").iterdir()) == paths
    assert all(map(is_whole, paths, outputs)) and paths[0].suffix == ".mp4"


def test_an_artifact_is_downloaded_in_any_of_its_forms(sume, artifact, tmp_path):
    """Its URL, its JSON or its generated model."""
    [model, _] = sume.jobs.result(video(sume).id).data.result.artifacts
    for form in (artifact.url, artifact.raw, model):
        assert is_whole(sume.download(form, tmp_path, name="cup.mp4"), artifact)
        (tmp_path / "cup.mp4").unlink()


@pytest.mark.parametrize(
    ("strike", "cause"),
    [
        (lambda faults, **how: faults.corrupt(**how), "checksum"),
        (lambda faults, **how: faults.truncate(silently=True, **how), "size is 1024"),
        (lambda faults, **how: faults.truncate(**how), "RemoteProtocolError"),
        (lambda faults, **how: faults.html(503, **how), "503"),
    ],
)
def test_a_bad_transfer_is_retried_and_never_kept(fake, connect, artifact, tmp_path, strike, cause):
    """What was in its place stays until a whole file replaces it."""
    sume = connect(max_retries=1)
    (tmp_path / "cup.mp4").write_text("old")
    strike(fake.faults, on="download", times=3)
    with pytest.raises(TransferError, match=cause):
        sume.download(artifact, tmp_path, name="cup.mp4")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    assert is_whole(sume.download(artifact, tmp_path, name="cup.mp4"), artifact)


def test_a_file_that_is_too_long_is_cut_off(connect, artifact, tmp_path):
    """It cannot fill the disk."""
    with pytest.raises(TransferError, match="over 10 bytes"):
        connect(max_retries=0).download(Artifact(url=artifact.url, size_bytes=10), tmp_path)


@pytest.mark.parametrize(
    "path", ["/..%2F..%2Fevil", "/a/%2e%2e", "/", "/..\\evil", "/%00", "/" + "x" * 999]
)
@pytest.mark.parametrize("artifact_id", [None, "../..", "/etc/x"])
def test_a_file_stays_inside_its_folder(connect, tmp_path, path, artifact_id):
    """Whatever the URL or the id says."""
    sume = connect(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=b"x")))
    saved = sume.download(
        Artifact(url=f"https://media.test{path}", id=artifact_id), tmp_path / "out"
    )
    assert [found for found in tmp_path.rglob("*") if found.is_file()] == [saved]
    assert saved.parent == tmp_path / "out" and not saved.name.startswith(".")


@pytest.mark.parametrize(
    ("strike", "cause"),
    [
        (lambda faults, url: faults.html(404, on="download"), "expired"),
        (lambda faults, url: faults.redirect("http://media.test/a", on="download"), "not https"),
        (lambda faults, url: faults.redirect(url, on="download", rate=1), "more than 5"),
    ],
)
def test_a_url_that_leads_nowhere_is_a_transfer_error(
    fake, sume, artifact, tmp_path, strike, cause
):
    """It is not retried, and leaves no file."""
    strike(fake.faults, artifact.url)
    with pytest.raises(TransferError, match=cause):
        sume.download(artifact, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_download_with_mistaken_arguments_is_refused(sume, artifact, tmp_path):
    """Each gets its remedy."""
    with pytest.raises(InputError, match=r"name='cup\.MP4'"):
        sume.download(artifact, tmp_path / "cup.MP4")
    with pytest.raises(InputError, match="no folder"):
        sume.download(artifact, tmp_path, name="../cup.mp4")
    for no_artifact in (None, video(sume).wait()):
        with pytest.raises(InputError, match=r"result\.output"):
            sume.download(no_artifact, tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(TransferError, match="cannot be written"):
        sume.download(artifact, tmp_path / "file")


def test_a_file_that_is_already_there_is_not_fetched(fake, sume, artifact, tmp_path):
    """It is fetched again if it is damaged, or if there is no checksum to compare with."""

    def fetches(source):
        before = len(fake.requests)
        assert is_whole(sume.download(source, tmp_path, name="cup.mp4"), artifact)
        return len(fake.requests) > before

    assert [fetches(artifact), fetches(artifact), fetches(artifact.url)] == [True, False, True]
    (tmp_path / "cup.mp4").write_bytes(bytes(artifact.size_bytes))
    assert fetches(artifact)


def test_a_stream_gets_only_a_checked_file(fake, connect, socket_options):
    """A failed download writes nothing, and a retry does not write twice."""
    fake.artifact_bytes = 2_500_000
    sume, chunks = connect(max_retries=1, **socket_options), []
    artifact, stream = video(sume).wait().output, SimpleNamespace(write=chunks.append)
    fake.faults.corrupt(on="download", times=2).truncate(on="download")
    with pytest.raises(TransferError, match="checksum"):
        sume.download(artifact, stream)
    assert chunks == []
    assert sume.download(artifact, stream) is None
    assert hashlib.sha256(b"".join(chunks)).hexdigest() == artifact.checksum_sha256


def test_a_stream_that_accepts_a_little_at_a_time(sume, artifact):
    """An unbuffered file may do so."""
    digest = hashlib.sha256()

    class Narrow(io.RawIOBase):
        def write(self, content):
            digest.update(content[:500])
            return len(content[:500])

    sume.download(artifact, Narrow())
    assert digest.hexdigest() == artifact.checksum_sha256


def test_an_async_write_is_awaited_or_refused(flavour, sume, artifact):
    """The async client awaits it, and the sync client says that it cannot."""
    chunks = []

    async def write(content):
        chunks.append(content)

    if flavour == "sync":
        with pytest.raises(InputError, match="AsyncSume"):
            sume.download(artifact, SimpleNamespace(write=write))
    else:
        sume.download(artifact, SimpleNamespace(write=write))
        assert len(b"".join(chunks)) == artifact.size_bytes


def test_a_stream_that_cannot_be_written_gets_a_clear_error(sume, artifact):
    """Each error names the cause."""
    closed = io.BytesIO()
    closed.close()
    for stream, cause in [(io.StringIO(), "binary file"), (None, "a folder"), (closed, "closed")]:
        with pytest.raises(InputError, match=cause):
            sume.download(artifact, stream)
    with pytest.raises(InputError, match="name="):
        sume.download(artifact, io.BytesIO(), name="cup.mp4")
    with open(__file__, "rb") as read_only, pytest.raises(TransferError, match="binary writing"):
        sume.download(artifact, read_only)
