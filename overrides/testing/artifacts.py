"""
The files that a job makes.

Each file is a repeated pattern of bytes, followed by the artifact's id. This makes every file
different without storing any, and the pattern is hashed only once for each size.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from .bodies import output_count
from .jobs import Job
from .messages import JSON

_BLOCK = bytes(range(256)) * 256
_POSTER_BYTES = 512
_FILES = {
    "video": ("video.mp4", "video/mp4"),
    "audio": ("audio.mp3", "audio/mpeg"),
    "file": ("file.bin", "application/octet-stream"),
}
_IMAGE_TYPES = {"jpg": "image/jpeg", "svg": "image/svg+xml"}


@dataclass(frozen=True)
class Artifact:
    id: str
    type: str
    filename: str
    content_type: str
    size_bytes: int
    poster: bool = False

    @property
    def path(self) -> str:
        return f"/artifacts/{self.id}/{self.filename}"

    @property
    def _tail(self) -> bytes:
        return self.id.encode()[max(len(self.id) - self.size_bytes, 0) :]

    def chunks(self) -> Iterator[bytes]:
        yield from _filler(self.size_bytes - len(self._tail))
        yield self._tail

    def checksum(self) -> str:
        digest = _filler_digest(self.size_bytes - len(self._tail)).copy()
        digest.update(self._tail)
        return digest.hexdigest()

    def view(self, media_origin: str) -> JSON:
        return {
            "id": self.id,
            "type": self.type,
            "url": media_origin + self.path,
            "content_type": self.content_type,
            "public_artifact_id": self.id,
            "visibility": "public_by_link",
            **({"stage": "poster"} if self.poster else {}),
            "size_bytes": self.size_bytes,
            "width": None,
            "height": None,
            "duration_ms": None,
            # Sume's recorded poster has no checksum either.
            "checksum_sha256": None if self.poster else self.checksum(),
        }


def artifacts_of(job: Job) -> list[Artifact]:
    if job.status != "completed":
        return []
    stem, size = f"artf_{job.id}", job.artifact_bytes
    if job.output == "image":
        suffix = job.charge.body.get("output_format", "png")
        content_type = _IMAGE_TYPES.get(suffix, f"image/{suffix}")
        return [
            Artifact(f"{stem}_{n}", "image", f"image-{n:02}.{suffix}", content_type, size)
            for n in range(output_count(job.charge.body))
        ]
    main = Artifact(f"{stem}_0", job.output, *_FILES[job.output], size)
    if job.output != "video":
        return [main]
    poster = Artifact(f"{stem}_1", "image", "poster-00.jpg", "image/jpeg", _POSTER_BYTES, True)
    return [main, poster]


def artifact_views(job: Job, media_origin: str) -> list[JSON]:
    return [artifact.view(media_origin) for artifact in artifacts_of(job)]


def job_id_of(artifact_id: str) -> str:
    return artifact_id.removeprefix("artf_").rpartition("_")[0]


def _filler(size: int) -> Iterator[bytes]:
    for start in range(0, size, len(_BLOCK)):
        yield _BLOCK[: size - start]


@lru_cache(maxsize=32)
def _filler_digest(size: int) -> hashlib._Hash:
    digest = hashlib.sha256()
    for chunk in _filler(size):
        digest.update(chunk)
    return digest
