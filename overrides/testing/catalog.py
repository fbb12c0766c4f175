"""
What the fake sells: the paid routes, the fields that each accepts, the models and their prices.

The catalog has the shape that was recorded from Sume, and so do the slugs and capabilities of
`gpt-image-2` and `veo-3.1`. The others, and all prices, are invented. The fake shows capabilities
and constraints, but does not enforce them.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal, NoReturn

from .messages import JSON, HttpError, Request, invalid
from .settings import Money, Settings, dollars, micros

Output = Literal["image", "video", "audio", "file"]

CAP = "generation_spend_cap_usd"


@dataclass(frozen=True)
class Rule:
    expected: str
    """Completes the error message "FIELD must be ..."."""
    allows: Callable[[Any], bool]

    def __or__(self, other: Rule) -> Rule:
        expected = f"{self.expected}, or {other.expected}"
        return Rule(expected, lambda value: self.allows(value) or other.allows(value))


@dataclass(frozen=True)
class Shape:
    """The fields that one route accepts."""

    rules: Mapping[str, Rule]
    required: tuple[str, ...] = ()
    refuses_unknown_fields: bool = True

    def read(self, request: Request) -> JSON:
        body = _parse(request)
        unknown = [
            name
            for name in body
            if name not in self.rules and (self.refuses_unknown_fields or name == CAP)
        ]
        if unknown:
            raise invalid(dict.fromkeys(unknown, "is not a known parameter"), "unknown_parameter")
        problems = {name: "is required" for name in self.required if name not in body}
        for name, value in body.items():
            if name in self.rules and not self.rules[name].allows(value):
                problems[name] = f"must be {self.rules[name].expected}"
        if problems:
            raise invalid(problems)
        return body


def _parse(request: Request) -> JSON:
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise HttpError("unsupported_media_type", "Send Content-Type: application/json.")
    try:
        body = json.loads(request.body, parse_constant=_refuse_constant)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise invalid({"": "The body must be a JSON object"}, "bad_request")
    return body


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is Python's extension to JSON")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _whole_number(low: int, high: float = math.inf) -> Rule:
    return Rule(
        f"a whole number from {low} to {high}",
        lambda value: _is_number(value) and value % 1 == 0 and low <= value <= high,
    )


def _one_of(choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices.split())}", lambda value: value in choices.split())


def _matching(expected: str, pattern: str) -> Rule:
    regex = re.compile(pattern, re.DOTALL)
    return Rule(expected, lambda value: isinstance(value, str) and bool(regex.fullmatch(value)))


def _urls(least: int, most: int) -> Rule:
    return Rule(
        f"a list of {least} to {most} URLs",
        lambda value: (
            isinstance(value, list) and least <= len(value) <= most and all(map(_URL.allows, value))
        ),
    )


_TEXT = _matching("text that is not empty", r".+")
_URL = _matching("a URL", r"https?://.+")
_RATIO = _matching("an aspect ratio such as 16:9", r"auto-?|[\d.]+:[\d.]+")
_OBJECT = Rule("an object", lambda value: isinstance(value, dict))
_BOOLEAN = Rule("true or false", lambda value: isinstance(value, bool))
_AMOUNT = Rule("a number above zero", lambda value: _is_number(value) and value > 0)

_ROUTER = {
    "model": _TEXT,
    "prompt": _TEXT,
    "aspect_ratio": _RATIO,
    "mode": _one_of("async sync subscribe webhook"),
    "webhook_url": _URL,
    "wait_timeout_seconds": _whole_number(0, 30),
    "metadata": _OBJECT,
    "model_params": _OBJECT,
    "project_id": _TEXT,
}
IMAGE = Shape(
    {
        **_ROUTER,
        "image_urls": _urls(1, 16),
        "mask_url": _URL,
        "image_size": _TEXT | _OBJECT,
        "quality": _TEXT,
        "resolution": _one_of("0.5K 1K 2K 4K 720p 1080p"),
        "num_images": _whole_number(1, 10),
        "output_format": _one_of("png jpeg jpg webp gif svg"),
        "background": _one_of("auto transparent opaque"),
    },
    required=("model", "prompt"),
)
VIDEO = Shape(
    {
        **_ROUTER,
        "duration": _whole_number(1, 600) | _one_of("auto"),
        "resolution": _one_of("360p 480p 540p 720p 768p 1080p 2K 4K 4k 8K"),
        "generate_audio": _BOOLEAN,
        "image_url": _URL,
        "end_image_url": _URL,
        "video_url": _URL,
        "audio_url": _URL,
        "reference_image_urls": _urls(0, 30),
        "reference_video_urls": _urls(0, 10),
        "reference_audio_urls": _urls(0, 10),
    },
    required=("model",),
)
REMIX = Shape(
    {
        "video_url": _URL,
        "image_urls": _urls(1, 8),
        "preset_id": _TEXT,
        "prompt": _TEXT,
        "resolution": _TEXT,
        "duration": _whole_number(4, 15),
    },
    required=("video_url",),
)
REMIX_LITE = Shape(
    {
        "video_url": _URL,
        "image_urls": _urls(1, 8),
        "resolution": _one_of("720p 1080p"),
        "duration": _whole_number(4, 15),
    },
    required=("video_url", "image_urls"),
)
# Accepts extra fields, because the other fields of an Agent Completion are not known.
COMPLETION = Shape(
    {"instruction": _TEXT, CAP: _AMOUNT}, ("instruction", CAP), refuses_unknown_fields=False
)
ANY_WITH_CAP = Shape({CAP: _AMOUNT}, (CAP,), refuses_unknown_fields=False)
ANY_WITHOUT_CAP = Shape({}, refuses_unknown_fields=False)
ESTIMATE = Shape({"model": _TEXT, "input": _OBJECT}, ("model",), refuses_unknown_fields=False)
UPLOAD = Shape(
    {"content_type": _TEXT, "size_bytes": _whole_number(1), "filename": _TEXT},
    required=("content_type", "size_bytes"),
)


def output_count(body: JSON) -> int:
    """How many images a body asks for. A bad value counts as 1: the estimate accepts anything."""
    count = body.get("num_images", 1)
    return int(count) if IMAGE.rules["num_images"].allows(count) else 1


@dataclass(frozen=True)
class PaidRoute:
    shape: Shape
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


def _video(usd: str) -> Model:
    modes, constraints = ("text-to-video", "image-to-video"), ("duration 2 to 15 seconds",)
    return Model(usd, "video", "fake", modes, _video_capabilities(takes_media=True), constraints)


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
        REMIX, "video", catalog_id=f"{REMIX_MODEL}-{mode}", remix_mode=mode
    )
    for mode in ("motion-transfer", "object-swap", "restyle")
}
_LITE_PATH, _LITE_ID = "/v1/sume/remix-lite/object-swap/v1.0", "sume-remix-lite-object-swap"
_ROUTES = {
    "/v1/agent/completions": PaidRoute(COMPLETION, "video", is_run=True),
    "/v1/image-router/generate": PaidRoute(IMAGE, "image"),
    "/v1/video-router/generate": PaidRoute(VIDEO, "video"),
    _LITE_PATH: PaidRoute(REMIX_LITE, "video", catalog_id=_LITE_ID),
    **_REMIX_ROUTES,
}
_MODELS = {
    "gpt-image-2": _image("0.05", "openai", qualities=["low", "medium", "high"], max_images=4),
    "nano-banana-pro": _image("0.10"),
    "flux-2-pro": _image("0.03"),
    "seedance-2.5": _video("1.00"),
    "kling-4": _video("0.80"),
    "veo-3.1": Model(
        "2.00",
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
        if route.usd is not None:  # The routers take only ids. An added route takes slugs too.
            listed = self._listed()
            name = {f"{row.company}/{id_}": id_ for id_, row in listed.items()}.get(name, name)
            if name not in listed:
                return route.usd
        model = self._find(name)
        if model is None:
            raise _model_not_found(name)
        usd = dollars(_UNLISTED_USD if model.usd is None else model.usd) * output_count(body)
        seconds = self._estimated_seconds(model, body)
        return usd * max(dollars(body["duration"]) / seconds, Decimal(1)) if seconds else usd

    def estimate(self, name: str, body: JSON) -> JSON:
        model = self._find(name)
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
        return [_row(name, model) for name, model in self._listed().items()]

    def _find(self, name: str) -> Model | None:
        """The model, at the price that the test has set for it."""
        prices, model = self._settings.prices, self.models.get(name)
        if name in prices:
            return replace(model or Model(None), usd=prices[name])
        if model and any(name == route.catalog_id for route in _REMIX_ROUTES.values()):
            return replace(model, usd=prices.get(REMIX_MODEL, model.usd))
        return model

    def _listed(self) -> dict[str, Model]:
        found = {name: self._find(name) for name in [*self.models, *self._settings.prices]}
        return {name: model for name, model in found.items() if model and model.usd is not None}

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
