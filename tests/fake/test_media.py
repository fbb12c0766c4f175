import hashlib
import tracemalloc

import httpx
import pytest


def test_an_upload_can_be_used(fake, api):
    """A completed upload is recorded without its bytes, and a submit can name it."""
    offer = api.offer()
    assert api.put(offer).status_code == 200
    (upload,) = fake.uploads
    assert upload.public_url == offer["public_url"] != api.offer()["public_url"]
    assert upload.sha256 == hashlib.sha256(b"hello").hexdigest()
    assert [request.body for request in fake.requests if request.kind == "upload"] == [b""]
    assert api.video(image_url=upload.public_url).status_code == 202


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        (b"hello", {"authorization": "Bearer x"}, 400),
        (b"hello", {"x-api-key": "x"}, 400),
        (b"hello", {"content-type": "image/jpeg"}, 403),
        (b"hell", {}, 403),
        ([b"hel", b"lo"], {}, 411),
    ],
)
def test_a_wrong_put_is_refused(fake, api, content, headers, status):
    """A PUT with an API key, other headers, another size or no stated size stores nothing."""
    assert api.put(api.offer(), content, headers).status_code == status
    assert fake.uploads == []


def test_upload_urls_have_limits(fake, local, refusal):
    """An upload is 2 GiB at most, and its URL needs its signature and lasts 15 minutes."""
    too_large = {"content_type": "video/mp4", "size_bytes": 2**31 + 1}
    assert refusal(local.post("/v1/files/generate-upload-url", too_large)) == (
        413,
        "asset_too_large",
    )
    offer = local.offer()
    assert local.put(offer | {"upload_url": offer["upload_url"].split("?")[0]}).status_code == 403
    fake.advance(901)
    assert local.put(offer).status_code == 403


def test_missing_and_expired_uploads_are_unreadable(fake, api, refusal):
    """A submit that names one is refused, though a replay still gets its receipt."""
    offer = api.offer()
    fields = {"reference_image_urls": [offer["public_url"]]}
    assert refusal(api.video("k", **fields)) == (400, "media_unreadable")
    api.put(offer)
    assert api.video("k", **fields).status_code == 202
    fake.expire_uploads()
    assert api.video("k", **fields).status_code == 200
    assert refusal(api.video("new", **fields)) == (400, "media_unreadable")


@pytest.mark.parametrize("size", [0, 10, 200_000])
def test_an_artifact_matches_its_size_and_checksum(fake, api, size):
    """The bytes served are the bytes described, from another origin; a video has a poster."""
    fake.artifact_bytes = size
    video, poster = api.artifacts(api.buy())
    content = api.http.get(video["url"]).content
    assert len(content) == video["size_bytes"] == size
    assert hashlib.sha256(content).hexdigest() == video["checksum_sha256"]
    assert httpx.URL(video["url"]).netloc != api.http.base_url.netloc
    assert (poster["stage"], poster["type"]) == ("poster", "image")


def test_each_image_differs(fake, local):
    """`num_images` gives that many different files, in the format asked for."""
    body = {"model": "flux-2-pro", "prompt": "A cup", "num_images": 3, "output_format": "jpg"}
    local.post("/v1/image-router/generate", body)
    replies = [local.http.get(image["url"]) for image in local.artifacts(fake.charges[0].id)]
    assert len({reply.content for reply in replies}) == 3
    assert {reply.headers["content-type"] for reply in replies} == {"image/jpeg"}


def test_the_media_host_wants_a_user_agent(api):
    """urllib's User-Agent, or none, is a 403; an unknown file is a 404."""
    url = api.artifacts(api.buy())[0]["url"]
    assert api.http.get(url, headers={"user-agent": "Python-urllib/3.11"}).status_code == 403
    assert api.http.send(httpx.Request("GET", url)).status_code == 403
    assert api.http.get(url + "x").status_code == 404


def test_artifacts_can_redirect(fake, api):
    """With `artifacts_redirect`, the file is one hop away."""
    fake.artifacts_redirect = True
    reply = api.http.get(api.artifacts(api.buy())[0]["url"], follow_redirects=True)
    assert [hop.status_code for hop in reply.history] == [302]
    assert len(reply.content) == fake.artifact_bytes


def test_large_files_are_streamed(fake, api):
    """Moving 32 MB each way holds a small part of it at any time."""
    size, block = 32 * 2**20, bytes(2**16)
    fake.artifact_bytes = size
    tracemalloc.start()
    try:
        blocks = (block for _ in range(size // len(block)))
        api.put(api.offer(size), blocks, {"content-length": str(size)})
        with api.http.stream("GET", api.artifacts(api.buy())[0]["url"]) as reply:
            downloaded = sum(map(len, reply.iter_bytes()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert downloaded == fake.uploads[0].size_bytes == size
    assert peak < size / 8
