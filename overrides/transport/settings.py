"""Values from outside, cleaned and checked: arguments, the environment, and fields of replies."""

from __future__ import annotations

import ipaddress
import json
import math
import os
import re
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import httpx

from ..errors import InputError, shown
from ..runtime.encoding import is_uuid

DEFAULT_BASE_URL = "https://api.sume.com"
#: `copy.deepcopy`, `pickle` and checkpointers fail on JSON that is nested much deeper than this.
MAX_JSON_DEPTH = 100
_TOO_LONG = 10**255
_NOT_IN_NAME = re.compile(r"[\x00-\x1f\ud800-\udfff]")
_RESERVED_HEADERS = {
    "accept-encoding",
    "authorization",
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "expect",
    "host",
    "idempotency-key",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "x-api-key",
}


def tidy(text: str) -> str:
    """Remove a byte order mark and the white space around a value."""
    return text.lstrip("\ufeff").strip()


def setting(given: object, name: str, variable: str) -> str | None:
    """Return the argument, or else the environment variable. A blank argument is an error."""
    if given is None:
        return tidy(os.environ.get(variable, "")) or None
    if not isinstance(given, str) or not tidy(given):
        raise InputError(f"{name} must be text and not blank. Leave it out to use {variable}.")
    return tidy(given)


def read_api_key(given: str | None) -> str:
    key = setting(given, "api_key", "SUME_API_KEY")
    if key is None:
        raise InputError("There is no API key. Set SUME_API_KEY, or pass api_key=.")
    if not re.fullmatch(r"[!-~]+", key) or key[0] in "'\"":
        raise InputError(
            "The API key contains a space, a quote or another invalid character. Copy only the "
            "key, without 'Bearer'."
        )
    return key


def read_base_url(given: str | None) -> str:
    text = setting(given, "base_url", "SUME_API_BASE_URL") or DEFAULT_BASE_URL
    url = secure_url(text)
    if url is None or url.userinfo or url.query or url.fragment:
        # The message leaves out the value, which may contain a password or be the API key.
        raise InputError(
            f"The base URL must look like {DEFAULT_BASE_URL}, with no user, query or fragment. "
            "Plain http is for loopback only."
        )
    path = re.sub(r"(?i)(/v1)?/*$", "", url.path, count=1)
    return f"{url.scheme}://{url.netloc.decode()}{path}"


def secure_url(text: object) -> httpx.URL | None:
    """Return `text` as a URL if it is https, or http on loopback."""
    try:
        url = httpx.URL(str(text))
        # Parse it again, because httpx drops a default port only if the scheme is in lower case.
        url = httpx.URL(str(url))
    except (httpx.InvalidURL, ValueError):
        return None
    secure = url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host))
    return url if secure and url.host and "%" not in url.host else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_name(given: object, name: str) -> str:
    """Read a business id, a take or a namespace. `7`, `"7"` and `" 7 "` are the same name."""
    is_number = isinstance(given, int) and not isinstance(given, bool) and abs(given) < _TOO_LONG
    is_name = is_number or isinstance(given, str) or is_uuid(given)
    text = tidy(given if isinstance(given, str) else str(given)) if is_name else ""
    if not 0 < len(text) <= 255 or _NOT_IN_NAME.search(text):
        raise InputError(
            f"{name} must be a whole number, or one line of text of 1 to 255 characters, not "
            f"{shown(given)}."
        )
    return text


def read_headers(given: object) -> dict[str, str]:
    """Check `default_headers`, and put the names in lower case. Errors never show a value."""
    if not isinstance(given, Mapping | None):
        raise InputError("default_headers must be a dict of header names and values.")
    headers = {}
    for given_name, value in (given or {}).items():
        is_text = isinstance(given_name, str)
        name = given_name.lstrip("\ufeff").strip(" \t").lower() if is_text else ""
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise InputError(
                "default_headers has an invalid header name. Use letters, digits and hyphens, "
                "with no colon, space or line break."
            )
        if name.replace("_", "-") in _RESERVED_HEADERS:  # some servers read _ as -
            raise InputError(
                f"The client controls the {given_name} header. Remove it from default_headers."
            )
        text = value.lstrip("\ufeff").strip(" \t") if isinstance(value, str) else None
        if text is None or not (text.isascii() and text.isprintable()):
            raise InputError(
                f"The {given_name} header in default_headers must be a string of printable ASCII "
                "with no line break. Strip or encode its value."
            )
        headers[name] = text
    return headers


def read_max_retries(given: object) -> int:
    if type(given) is not int or given < 0:
        raise InputError(f"max_retries must be a whole number, zero or more, not {shown(given)}.")
    return given


def read_seconds(given: object, name: str, *, zero: bool = False) -> float:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        seconds = math.nan
    if not (0 < seconds <= sys.float_info.max or (zero and seconds == 0)):
        least = "zero or more" if zero else "above zero"
        raise InputError(f"{name} must be a finite number of seconds, {least}, not {shown(given)}.")
    return seconds


def read_json(content: bytes | str) -> Any:
    """Return the JSON in `content`, or `None` if it is invalid or deeper than `MAX_JSON_DEPTH`."""
    try:
        value = json.loads(content)
        # Counting brackets is much faster, and rules out nearly every reply.
        brackets = sum(map(content.count, b"[{")) if isinstance(content, bytes) else math.inf
        return None if brackets > MAX_JSON_DEPTH and _is_too_deep(value) else value
    except (ValueError, RecursionError, MemoryError):
        return None


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (dict, list)) and item]
        if not containers:
            return False
        level = []
        for item in containers:
            level += item.values() if isinstance(item, dict) else item
    return True


def as_text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def as_seconds(value: Any) -> float | None:
    """Read a number of seconds from a reply. Return `None` if it is not a usable number."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < math.inf else None
