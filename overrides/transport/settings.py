"""Settings from arguments and the environment, tidied and checked."""

from __future__ import annotations

import math
import os
import re
from datetime import timedelta

import httpx

from ..errors import InputError
from ..runtime.canonical import is_uuid
from .pool import is_loopback

DEFAULT_BASE_URL = "https://api.sume.com"


def tidy(text: str) -> str:
    """Drop what an editor or a paste leaves around a value."""
    return text.lstrip("\ufeff").strip()


def setting(given: object, name: str, variable: str) -> str | None:
    """Return the argument, else the variable. Only the variable may be blank."""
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
            "The API key holds a space, a quote or a character that no key has. Copy the key "
            "alone, without 'Bearer'."
        )
    return key


def read_base_url(given: str | None) -> str:
    text = setting(given, "base_url", "SUME_API_BASE_URL") or DEFAULT_BASE_URL
    url = secure_url(text)
    if url is None or url.userinfo or url.query or url.fragment:
        # Not quoted, for it may hold a password or be the key itself.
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
        # Again, because httpx drops a default port only where the scheme is in lower case.
        url = httpx.URL(str(url))
    except (httpx.InvalidURL, ValueError):
        return None
    secure = url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host))
    return url if secure and url.host and "%" not in url.host else None


def read_name(given: object, name: str) -> str:
    """Read a business id, a take or a namespace. `7`, `"7"` and `" 7 "` are one name."""
    is_name = (isinstance(given, str | int) or is_uuid(given)) and not isinstance(given, bool)
    text = tidy(given if isinstance(given, str) else str(given)) if is_name else ""
    if not 0 < len(text) <= 255 or re.search(r"[\x00-\x1f\ud800-\udfff]", text):
        raise InputError(
            f"{name} must be a whole number, or one line of text of 1 to 255 characters, not "
            f"{given!r:.80}."
        )
    return text


def read_seconds(given: object, name: str, *, zero: bool = False) -> float:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        seconds = math.nan
    if not (0 < seconds < math.inf or (zero and seconds == 0)):
        least = "zero or more" if zero else "above zero"
        raise InputError(f"{name} must be a finite number of seconds, {least}, not {given!r}.")
    return seconds
