"""The rules that Sume applies to each request body."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from .messages import JSON, Request
from .refusals import HttpError, invalid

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
