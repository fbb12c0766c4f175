"""
The media host. It takes uploads and serves artifacts, and it does not use API keys.

Each artifact repeats the digest of its id. This makes every file different without storing any.
"""

import hashlib
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import quote

from httpx import Response

from ..runtime.public import public
from .catalog import UploadBody, output_count, read_body
from .jobs import Job, Jobs
from .messages import JSON, HttpError, Request, data_reply, invalid, timestamp
from .settings import Settings

_MAX_UPLOAD_BYTES = 2 * 1024**3
_UPLOAD_SECONDS = 15 * 60
_ASSET_URL = re.compile(r"https?://[^/]+/assets/(asset_fake\d+)/")
_ARTIFACT_PATH = re.compile(r"(/cdn)?(/artifacts/artf_([^/]+)_\d+/.+)")
_CHUNK_BYTES = 64 * 1024
_POSTER_BYTES = 512
_FILES = {
    "video": ("video.mp4", "video/mp4"),
    "audio": ("audio.mp3", "audio/mpeg"),
    "file": ("file.bin", "application/octet-stream"),
}
_IMAGE_TYPES = {"jpg": "image/jpeg", "svg": "image/svg+xml"}


@public("sume_client.testing")
@dataclass(slots=True, kw_only=True)
class Upload:
    """A file that was uploaded. Its bytes are not kept."""

    asset_id: str
    public_url: str
    filename: str | None
    content_type: str
    size_bytes: int
    sha256: str | None = None
    expired: bool = False
    signature: str = field(repr=False)
    put_before: float = field(repr=False)


class Media:
    def __init__(self, settings: Settings, jobs: Jobs) -> None:
        self._settings = settings
        self._jobs = jobs
        self._issued: dict[str, Upload] = {}
        self.uploads: list[Upload] = []

    def issue_upload_url(self, request: Request) -> Response:
        body = read_body(UploadBody, request)
        if body["size_bytes"] > _MAX_UPLOAD_BYTES:
            raise HttpError("asset_too_large", "An upload may be 2 GiB at most.")
        asset_id = f"asset_fake{len(self._issued) + 1:028}"
        name = quote(body.get("filename", "source"), safe="", errors="replace")
        upload = self._issued[asset_id] = Upload(
            asset_id=asset_id,
            public_url=f"{request.media_origin}/assets/{asset_id}/{name}",
            filename=body.get("filename"),
            content_type=body["content_type"],
            size_bytes=int(body["size_bytes"]),
            signature=secrets.token_hex(16),
            put_before=self._jobs.now() + _UPLOAD_SECONDS,
        )
        data = {
            "upload_url": f"{request.media_origin}/uploads/{asset_id}?signature={upload.signature}",
            "upload_method": "PUT",
            "upload_headers": {"content-type": upload.content_type, "x-fake-asset": asset_id},
            "public_url": upload.public_url,
            "expires_at": timestamp(upload.put_before),
            "asset_id": asset_id,
        }
        return data_reply(data, 201)

    def check_uploads_readable(self, body: JSON) -> None:
        """Refuse a body that names an upload which never arrived or has expired."""
        for name, value in body.items():
            for url in value if isinstance(value, list) else [value]:
                if isinstance(url, str) and (match := _ASSET_URL.match(url)):
                    upload = self._issued.get(match[1])
                    if upload is None or upload.sha256 is None or upload.expired:
                        raise invalid({name: "could not be read"}, "media_unreadable")

    def handle(self, request: Request) -> Response:
        if request.method == "PUT":
            return self._put(request)
        return self._get(request) if request.method == "GET" else _refuse(405, "MethodNotAllowed")

    def _put(self, request: Request) -> Response:
        upload, headers = self._issued.get(request.path.removeprefix("/uploads/")), request.headers
        if request.api_key is not None:
            return _refuse(400, "OnlyOneAuthMechanismAllowed")
        if "content-length" not in headers:
            return _refuse(411, "MissingContentLength")
        if upload is None or (
            request.query.get("signature") != upload.signature
            or headers.get("content-type") != upload.content_type
            or headers.get("x-fake-asset") != upload.asset_id
            or request.size_bytes != upload.size_bytes
        ):
            return _refuse(403, "SignatureDoesNotMatch")
        if self._jobs.now() > upload.put_before:
            return _refuse(403, "RequestExpired")
        if upload.sha256 is None:
            self.uploads.append(upload)
        upload.sha256 = request.sha256
        return Response(200)

    def _get(self, request: Request) -> Response:
        agent = request.headers.get("user-agent", "")
        if not agent or agent.startswith("Python-urllib"):
            return _refuse(403, "AccessDenied")
        match = _ARTIFACT_PATH.fullmatch(request.path)
        if match is None or (job := self._jobs.by_id.get(match[3])) is None:
            return _refuse(404, "NoSuchKey")
        redirected, path = match[1], match[2]
        if self._settings.artifacts_redirect and not redirected:
            return Response(302, headers={"location": f"{request.origin}/cdn{path}"})
        for artifact in artifact_views(job, media_origin=""):
            if artifact["url"] == path:
                size = artifact["size_bytes"]
                headers = {"content-type": artifact["content_type"], "content-length": str(size)}
                return Response(200, headers=headers, content=_content(artifact["id"], size))
        return _refuse(404, "NoSuchKey")


def _refuse(status: int, code: str) -> Response:
    # An object store answers errors in XML, not in Sume's JSON format.
    content = f"<Error><Code>{code}</Code></Error>"
    return Response(status, headers={"content-type": "application/xml"}, content=content)


def artifact_views(job: Job, media_origin: str) -> list[JSON]:
    def view(number: int, kind: str, name: str, content_type: str, *, poster: bool = False) -> JSON:
        artifact_id = f"artf_{job.id}_{number}"
        size = _POSTER_BYTES if poster else job.artifact_bytes
        return {
            "id": artifact_id,
            "type": kind,
            "url": f"{media_origin}/artifacts/{artifact_id}/{name}",
            "content_type": content_type,
            "public_artifact_id": artifact_id,
            "visibility": "public_by_link",
            **({"stage": "poster"} if poster else {}),
            "size_bytes": size,
            "width": None,
            "height": None,
            "duration_ms": None,
            # Sume's recorded poster has no checksum either.
            "checksum_sha256": None if poster else _checksum(artifact_id, size),
        }

    if job.status != "completed":
        return []
    if job.route.output == "image":
        suffix = job.charge.body.get("output_format", "png")
        content_type = _IMAGE_TYPES.get(suffix, f"image/{suffix}")
        numbers = range(output_count(job.charge.body))
        return [view(n, "image", f"image-{n:02}.{suffix}", content_type) for n in numbers]
    main = view(0, job.route.output, *_FILES[job.route.output])
    if job.route.output != "video":
        return [main]
    return [main, view(1, "image", "poster-00.jpg", "image/jpeg", poster=True)]


def _content(artifact_id: str, size: int) -> Iterator[bytes]:
    pattern = hashlib.sha256(artifact_id.encode()).digest()
    chunk = pattern * (_CHUNK_BYTES // len(pattern))
    for start in range(0, size, _CHUNK_BYTES):
        yield chunk[: size - start]


@lru_cache(maxsize=4096)  # Every view of a job has its checksums, and a file can be large.
def _checksum(artifact_id: str, size: int) -> str:
    digest = hashlib.sha256()
    for chunk in _content(artifact_id, size):
        digest.update(chunk)
    return digest.hexdigest()
