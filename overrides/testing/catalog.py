"""
What the fake sells: the paid routes, the fields that each accepts, the models and their prices.

The catalog has the shape that was recorded from Sume, and so do the slugs and capabilities of
`gpt-image-2` and `veo-3.1`. The others, and all prices, are invented. The fake shows capabilities
and constraints, but does not enforce them.
"""

import json
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, NoReturn, Required

from pydantic import ConfigDict, Field, InstanceOf, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from .messages import JSON, HttpError, Request, invalid
from .settings import Money, Settings, dollars, micros

Output = Literal["image", "video", "audio", "file"]

CAP = "generation_spend_cap_usd"

Text = Annotated[str, Field(min_length=1)]
Url = Annotated[str, Field(pattern=r"^https?://.")]
Whole = Annotated[float, Field(multiple_of=1, allow_inf_nan=False)]
"""JSON has one kind of number, so `5.0` is as good as `5`."""


@with_config(ConfigDict(strict=True, extra="forbid"))
class _Body(TypedDict):
    """A request body with only the fields that its class names."""


@with_config(ConfigDict(strict=True, extra="allow"))
class AnyBody(TypedDict):
    """A request body whose other fields are not known. It may not have a cap, unless it must."""


class CappedBody(AnyBody):
    generation_spend_cap_usd: Annotated[float, Field(gt=0, allow_inf_nan=False)]


class CompletionBody(CappedBody):
    instruction: Text


class _RouterBody(_Body, total=False):
    model: Required[Text]
    aspect_ratio: Annotated[str, Field(pattern=r"^(auto-?|[\d.]+:[\d.]+)$")]
    mode: Literal["async", "sync", "subscribe", "webhook"]
    webhook_url: Url
    wait_timeout_seconds: Annotated[Whole, Field(ge=0, le=30)]
    metadata: JSON
    model_params: JSON
    project_id: Text


class ImageBody(_RouterBody, total=False):
    prompt: Required[Text]
    image_urls: Annotated[list[Url], Field(min_length=1, max_length=16)]
    mask_url: Url
    image_size: Text | JSON
    quality: Text
    resolution: Literal["0.5K", "1K", "2K", "4K", "720p", "1080p"]
    num_images: Annotated[Whole, Field(ge=1, le=10)]
    output_format: Literal["png", "jpeg", "jpg", "webp", "gif", "svg"]
    background: Literal["auto", "transparent", "opaque"]


class VideoBody(_RouterBody, total=False):
    prompt: Text
    duration: Literal["auto"] | Annotated[Whole, Field(ge=1, le=600)]
    resolution: Literal["360p", "480p", "540p", "720p", "768p", "1080p", "2K", "4K", "4k", "8K"]
    generate_audio: bool
    image_url: Url
    end_image_url: Url
    video_url: Url
    audio_url: Url
    reference_image_urls: Annotated[list[Url], Field(max_length=30)]
    reference_video_urls: Annotated[list[Url], Field(max_length=10)]
    reference_audio_urls: Annotated[list[Url], Field(max_length=10)]


class _ClipBody(_Body, total=False):
    video_url: Required[Url]
    duration: Annotated[Whole, Field(ge=4, le=15)]


class RemixBody(_ClipBody, total=False):
    image_urls: Annotated[list[Url], Field(min_length=1, max_length=8)]
    preset_id: Text
    prompt: Text
    resolution: Text


class RemixLiteBody(_ClipBody, total=False):
    image_urls: Required[Annotated[list[Url], Field(min_length=1, max_length=8)]]
    resolution: Literal["720p", "1080p"]


class EstimateBody(AnyBody, total=False):
    model: Required[Text]
    input: JSON


class UploadBody(_Body, total=False):
    content_type: Required[Text]
    size_bytes: Required[Annotated[Whole, Field(ge=1)]]
    filename: Annotated[InstanceOf[str], Field(min_length=1)]  # It need not be valid Unicode.


_validator = cache(TypeAdapter[Any])


def read_body(shape: type, request: Request) -> JSON:
    """Return the request's JSON as it was sent, or raise the error that Sume would answer."""
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise HttpError("unsupported_media_type", "Send Content-Type: application/json.")
    try:
        body = json.loads(request.body, parse_constant=_refuse_constant)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise invalid({"": "The body must be a JSON object"}, "bad_request")
    unknown = [CAP] if CAP in body and CAP not in shape.__annotations__ else []
    problems = {}
    try:
        _validator(shape).validate_python(body)
    except ValidationError as error:
        unknown += [str(e["loc"][0]) for e in error.errors() if e["type"] == "extra_forbidden"]
        problems = {str(e["loc"][0]): f"is not valid: {e['msg']}" for e in error.errors()}
    if unknown:
        raise invalid(dict.fromkeys(unknown, "is not a known parameter"), "unknown_parameter")
    if problems:
        raise invalid(problems)
    return body


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is Python's extension to JSON")


def output_count(body: JSON) -> int:
    """How many images a body asks for. A bad value counts as 1: the estimate accepts anything."""
    return int(body["num_images"]) if body.get("num_images") in range(1, 11) else 1


@dataclass(frozen=True)
class PaidRoute:
    shape: type
    output: Output
    usd: Decimal | None = None
    """The price, unless the body names a model that has one."""
    catalog_id: str | None = None
    """The catalog row that prices this route, if its body names no model."""
    remix_mode: str | None = None
    is_run: bool = False
    honours_keys: bool = True


@dataclass(frozen=True)
class Model:
    """One row of the catalog."""

    usd: Money | None
    """The price of one output. With `None`, the catalog and the estimate do not know the model."""
    kind: str = "video"
    company: str = "fake"
    modes: tuple[str, ...] = ()
    capabilities: JSON = field(default_factory=dict)
    constraints: tuple[str, ...] = ()


def _image(usd: str, company: str = "fake", **capabilities: object) -> Model:
    common = {
        "text_to_image": True,
        "image_edit": True,
        "aspect_ratios": ["auto", "1:1", "16:9", "9:16", "4:3", "3:4", "5:4", "9:8", "4:5"],
        "resolutions": ["1K", "2K", "4K"],
        "qualities": [],
        "max_images": 10,
        "output_formats": ["png", "jpeg", "webp"],
    }
    return Model(usd, "image", company, ("text-to-image", "image-edit"), common | capabilities)


def _video(usd: str, *, text_only: bool = False, **capabilities: object) -> Model:
    media = ["image_to_video", "end_frame", "video_to_video"]
    media += ["reference_images", "reference_videos", "reference_audios"]
    common = {
        "text_to_video": True,
        **dict.fromkeys(media, not text_only),
        "audio": True,
        "resolutions": ["480p", "720p", "1080p"],
        "duration_seconds": {"min": 2, "max": 15},
        "aspect_ratios": ["16:9", "9:16", "1:1"],
    }
    modes = ("text-to-video",) if text_only else ("text-to-video", "image-to-video")
    return Model(usd, "video", "fake", modes, common | capabilities, ("duration 2 to 15 seconds",))


def _remix(usd: str, path: str, resolutions: list[str], needs: str) -> Model:
    capabilities = {
        "routes": [f"POST {path}"],
        "video_to_video": True,
        "resolutions": resolutions,
        "duration_seconds": {"min": 4, "max": 15},
    }
    return Model(usd, "video", "sume", ("video-to-video",), capabilities, (f"needs {needs}",))


REMIX_MODEL = "sume-remix"
"""The model that remix jobs report. Its price is the default for the three remix routes."""
_REMIX_ROUTES = {
    f"/v1/sume/remix/{mode}/v1.0": PaidRoute(
        RemixBody, "video", catalog_id=f"{REMIX_MODEL}-{mode}", remix_mode=mode
    )
    for mode in ("motion-transfer", "object-swap", "restyle")
}
_LITE_PATH, _LITE_ID = "/v1/sume/remix-lite/object-swap/v1.0", "sume-remix-lite-object-swap"
_ROUTES = {
    "/v1/agent/completions": PaidRoute(CompletionBody, "video", is_run=True),
    "/v1/image-router/generate": PaidRoute(ImageBody, "image"),
    "/v1/video-router/generate": PaidRoute(VideoBody, "video"),
    _LITE_PATH: PaidRoute(RemixLiteBody, "video", catalog_id=_LITE_ID),
    **_REMIX_ROUTES,
}
_MODELS = {
    "gpt-image-2": _image("0.05", "openai", qualities=["low", "medium", "high"], max_images=4),
    "nano-banana-pro": _image("0.10"),
    "flux-2-pro": _image("0.03"),
    "seedance-2.5": _video("1.00"),
    "kling-4": _video("0.80"),
    "veo-3.1": replace(
        _video(
            "2.00",
            text_only=True,
            resolutions=["720p", "1080p"],
            duration_seconds={"min": 4, "max": 8},
            duration_values=[4, 6, 8],
            aspect_ratios=["16:9", "9:16"],
        ),
        company="google",
        constraints=("text-to-video only", "duration 4, 6 or 8 seconds"),
    ),
    "wan-3.0": _video("0.50"),
    "sume/auto": _video("1.00"),
    REMIX_MODEL: Model("0.99"),
    _LITE_ID: _remix("0.49", _LITE_PATH, ["720p", "1080p"], "video_url and image_urls"),
    **{
        str(route.catalog_id): _remix(
            "0.99", path, ["480p", "720p", "1080p"], "video_url, and image_urls or preset_id"
        )
        for path, route in _REMIX_ROUTES.items()
    },
}
_UNLISTED_USD = 1
"""What a model costs if its price is `None`."""


class Catalog:
    """The charge, the estimate and the catalog's rows all come from here, so they agree."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.routes = dict(_ROUTES)
        self.models = dict(_MODELS)

    def price(self, route: PaidRoute, name: str, body: JSON) -> Decimal:
        """What a submit for the model `name` costs, before any cap or rounding."""
        models = self._at_current_prices()
        if route.usd is not None:  # The routers take only ids. An added route takes slugs too.
            slugs = {f"{row.company}/{id_}": id_ for id_, row in models.items()}
            name = slugs.get(name, name)
            if name not in models or models[name].usd is None:
                return route.usd
        model = models.get(name)
        if model is None:
            raise _model_not_found(name)
        usd = dollars(_UNLISTED_USD if model.usd is None else model.usd) * output_count(body)
        seconds = self._estimated_seconds(model, body)
        return usd * max(dollars(body["duration"]) / seconds, Decimal(1)) if seconds else usd

    def estimate(self, name: str, body: JSON) -> JSON:
        model = self._at_current_prices().get(name)
        if model is None or model.usd is None:
            raise _model_not_found(name)
        billing: JSON = {"unit": "output", "quantity": output_count(body)}
        if (seconds := self._estimated_seconds(model, body)) is not None:
            billing["duration_seconds"] = seconds
        if isinstance(body.get("resolution"), str):
            billing["resolution"] = body["resolution"]
        amount = _amount(dollars(model.usd) * output_count(body))
        return {"model": name, "currency": "USD", **amount, "billing": billing}

    def rows(self) -> list[JSON]:
        models = self._at_current_prices()
        return [_row(name, model) for name, model in models.items() if model.usd is not None]

    def _at_current_prices(self) -> dict[str, Model]:
        prices, models = dict(self._settings.prices), dict(self.models)
        if REMIX_MODEL in prices:
            for route in _REMIX_ROUTES.values():
                prices.setdefault(str(route.catalog_id), prices[REMIX_MODEL])
        for name, usd in prices.items():
            models[name] = replace(models.get(name, Model(None)), usd=usd)
        return models

    def _estimated_seconds(self, model: Model, body: JSON) -> int | None:
        seconds, limits = body.get("duration"), model.capabilities.get("duration_seconds")
        if type(seconds) is not int:
            return None
        if limits and self._settings.estimate_clamps_duration:
            return int(min(max(seconds, limits["min"]), limits["max"]))
        return seconds


def _row(name: str, model: Model) -> JSON:
    amount = _amount(dollars(model.usd or 0))
    return {
        "id": name,
        "slug": f"{model.company}/{name}",
        "name": name,
        "kind": model.kind,
        "pricing": {
            "currency": "USD",
            "unit": "output",
            "from_usd": amount["usd"],
            "from_usd_micros": amount["usd_micros"],
            "to_usd": amount["usd"],
            "qualifier": "from",
            "options": [{"label": "per output", **amount}],
        },
        "company": {"slug": model.company, "name": "FakeSume"},
        "description": "A simulated model.",
        "modes": model.modes,
        "capabilities": model.capabilities,
        "constraints": model.constraints,
    }


def _amount(usd: Decimal) -> JSON:
    text = f"{usd:.4f}" if micros(usd) % 100 == 0 else f"{usd:.6f}"
    return {"usd": text, "usd_micros": micros(usd), "route": "fake"}


def _model_not_found(model: str) -> HttpError:
    return HttpError("model_not_found", f"The fake has no price for {model!r}. Add it to `prices`.")
