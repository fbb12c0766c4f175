"""Compares a request with what Sume's catalog says that its model can do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..paid.catalog import Row
from ..runtime.call import dig

#: For a request field, the capability that lists its allowed values.
_VALUE_LISTS = {
    "resolution": "resolutions",
    "aspect_ratio": "aspect_ratios",
    "quality": "qualities",
    "output_format": "output_formats",
    "duration": "duration_values",
}
#: For a request field, the capability that is false if the model cannot use the field.
_FEATURES = {
    "image_urls": "image_edit",
    "image_url": "image_to_video",
    "end_image_url": "end_frame",
    "video_url": "video_to_video",
    "reference_image_urls": "reference_images",
    "reference_video_urls": "reference_videos",
    "reference_audio_urls": "reference_audios",
    "generate_audio": "audio",
}
#: Values that the routers spell in two ways, while the catalog lists one.
_ALIASES = {"4k": "4K", "jpg": "jpeg"}


def catalog_problems(row: Row, body: Mapping[str, Any]) -> dict[str, str]:
    """Return what is wrong, by field. Whatever the row does not mention is allowed."""
    return dict(_problems(row, body))


def allowed_values(row: Row, field: str) -> list[Any]:
    """Return the values that the row lists for a field. An empty list means that it lists none."""
    values = dig(row, "capabilities", _VALUE_LISTS.get(field, ""))
    return values if isinstance(values, list) else []


def allowed_range(row: Row, field: str) -> tuple[float | None, float | None]:
    """Return the lowest and highest number that the row allows for a field."""
    limits = {
        "duration": dig(row, "capabilities", "duration_seconds"),
        "num_images": {"max": dig(row, "capabilities", "max_images")},
    }
    places = [dig(row, "request_fields", field), limits.get(field)]
    lowest, highest = (
        next(filter(_is_number, (dig(place, end) for place in places)), None)
        for end in ("min", "max")
    )
    return lowest, highest


def join(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _problems(row: Row, body: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    model, rules = row["id"], row.get("request_fields")
    for field in rules if isinstance(rules, dict) else ():
        if dig(rules, field, "required") is True and field not in body:
            yield field, f"{model} needs it."
    for field, value in body.items():
        # Models of other kinds, such as lip sync, give these fields meanings of their own.
        is_described = row.get("kind") in ("image", "video") and field in _FEATURES
        lacks_feature = is_described and dig(row, "capabilities", _FEATURES[field]) is False
        if dig(rules, field, "omit") is True or (value and lacks_feature):
            yield field, f"{model} does not support it. Leave it out, or choose another model."
        elif wanted := _expected(row, field, value):
            yield field, f"{model} takes {wanted}, not {value!r:.80}."


def _expected(row: Row, field: str, value: object) -> str | None:
    """Describe the allowed values, unless `value` is one of them."""
    if field == "duration" and value == "auto":
        return None
    values = allowed_values(row, field)
    if values and value not in values and _ALIASES.get(str(value)) not in values:
        return f"one of {join(values)}"
    lowest, highest = allowed_range(row, field)
    if isinstance(value, int | float):
        if lowest is not None and value < lowest:
            return f"at least {lowest}"
        if highest is not None and value > highest:
            return f"at most {highest}"
    return None


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
