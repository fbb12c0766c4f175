"""
The rows of the fake's catalog, in the shape that was recorded from Sume.

The slugs and capabilities of `gpt-image-2` and `veo-3.1` follow the recording. The others are
invented. The fake shows capabilities and constraints, but does not enforce them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from .messages import JSON


@dataclass(frozen=True)
class Listing:
    """What the catalog says about one model, apart from its price."""

    kind: str = "video"
    company: str = "fake"
    modes: tuple[str, ...] = ()
    capabilities: JSON = field(default_factory=dict)
    constraints: tuple[str, ...] = ()

    def slug(self, model: str) -> str:
        return f"{self.company}/{model}"

    def row(self, model: str, amount: JSON) -> JSON:
        return {
            "id": model,
            "slug": self.slug(model),
            "name": model,
            "kind": self.kind,
            "pricing": {
                "currency": "USD",
                "unit": "output",
                "from_usd": amount["usd"],
                "from_usd_micros": amount["usd_micros"],
                "to_usd": amount["usd"],
                "qualifier": "from",
                "options": [{"label": "per output", **amount}],
            },
            "company": {"slug": self.company, "name": "FakeSume"},
            "description": "A simulated model.",
            "modes": self.modes,
            "capabilities": self.capabilities,
            "constraints": self.constraints,
        }


def _image(company: str = "fake", **capabilities: object) -> Listing:
    common = {
        "text_to_image": True,
        "image_edit": True,
        "aspect_ratios": ["auto", "1:1", "16:9", "9:16", "4:3", "3:4", "5:4", "9:8", "4:5"],
        "resolutions": ["1K", "2K", "4K"],
        "qualities": [],
        "max_images": 10,
        "output_formats": ["png", "jpeg", "webp"],
    }
    return Listing("image", company, ("text-to-image", "image-edit"), common | capabilities)


def _video_capabilities(*, takes_media: bool) -> JSON:
    media = ["image_to_video", "end_frame", "video_to_video"]
    media += ["reference_images", "reference_videos", "reference_audios"]
    return {
        "text_to_video": True,
        **dict.fromkeys(media, takes_media),
        "audio": True,
        "resolutions": ["480p", "720p", "1080p"],
        "duration_seconds": {"min": 2, "max": 15},
        "aspect_ratios": ["16:9", "9:16", "1:1"],
    }


def _remix(path: str, resolutions: list[str], needs: str) -> Listing:
    capabilities = {
        "routes": [f"POST {path}"],
        "video_to_video": True,
        "resolutions": resolutions,
        "duration_seconds": {"min": 4, "max": 15},
    }
    return Listing("video", "sume", ("video-to-video",), capabilities, (f"needs {needs}",))


_VIDEO = Listing(
    modes=("text-to-video", "image-to-video"),
    capabilities=_video_capabilities(takes_media=True),
    constraints=("duration 2 to 15 seconds",),
)
_VEO = Listing(
    company="google",
    modes=("text-to-video",),
    capabilities={
        **_video_capabilities(takes_media=False),
        "resolutions": ["720p", "1080p"],
        "duration_seconds": {"min": 4, "max": 8},
        "duration_values": [4, 6, 8],
        "aspect_ratios": ["16:9", "9:16"],
    },
    constraints=("text-to-video only", "duration 4, 6 or 8 seconds"),
)

REMIX_MODES = ("motion-transfer", "object-swap", "restyle")
REMIX_LITE_PATH = "/v1/sume/remix-lite/object-swap/v1.0"
REMIX_LITE_ID = "sume-remix-lite-object-swap"

LISTINGS = {
    "gpt-image-2": _image("openai", qualities=["low", "medium", "high"], max_images=4),
    "nano-banana-pro": _image(),
    "flux-2-pro": _image(),
    **dict.fromkeys(["seedance-2.5", "kling-4", "wan-3.0", "sume/auto"], _VIDEO),
    "veo-3.1": _VEO,
    **{
        f"sume-remix-{mode}": _remix(
            f"/v1/sume/remix/{mode}/v1.0",
            ["480p", "720p", "1080p"],
            "video_url, and image_urls or preset_id",
        )
        for mode in REMIX_MODES
    },
    REMIX_LITE_ID: _remix(REMIX_LITE_PATH, ["720p", "1080p"], "video_url and image_urls"),
}
