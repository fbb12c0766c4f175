"""
Turns `attachment:N` in a call into the URL of the Nth image, video or audio that the user attached.

That happens before the call gets its key, because after an edit the same number can be another
file. The bytes come only from the message: nothing here opens a file or fetches a URL.
"""

from __future__ import annotations

import base64
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..jobs.upload import upload
from ..session import Session
from ..transport.flow import Flow, Sleep, block
from ..transport.settings import secure_url
from .messages import Refusal, report_recoverable_errors

MAX_MEGABYTES = 100
_KINDS = ("image", "video", "audio")
_REFERENCE = re.compile(r"\[?attachment\W*(.*?)\]?", re.IGNORECASE)
_LABEL = re.compile(r"\[attachment:\d+\]")


class Attachment:
    """One content block, in LangChain's form, its JavaScript SDK's, or a provider's."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        form = str(given.get("type"))
        inner = given.get("source") or given.get(form) or given.get("image_url")
        fields = {**given, **(inner if isinstance(inner, Mapping) else {"link": inner})}
        self._link = str(_first(fields, "url", "link")).strip()
        self._data = _first(fields, "base64", "data")
        media_type = _first(fields, "mime_type", "mimeType", "media_type")
        if form == "input_audio":
            media_type = f"audio/{fields.get('format')}"
        if header := re.match(r"data:([^;,]*)[^,]*,", self._link, re.IGNORECASE):
            media_type, self._link, self._data = header[1], "", self._link[header.end() :]
        self._media_type = str(media_type).strip().lower()
        #: `None` for any other block, such as text or a PDF.
        self.kind = next((k for k in _KINDS if k in form or self._media_type.startswith(k)), None)
        #: Once it is known: its URL, or why it has none.
        self.outcome: str | Refusal | None = None
        #: Its earlier URL, if Sume could no longer read that.
        self._expired: str | None = None
        self._uploading = threading.Lock()

    def expire_if_in(self, text: str) -> bool:
        """Forget an upload that `text` names, once. Return whether it gets a new URL."""
        url = self._expired or self.outcome
        if not (self._data and isinstance(url, str) and url in text):
            return False
        if self._expired is None:
            self._expired, self.outcome = url, None
        return True

    def upload(self, session: Session) -> Flow[None]:
        """Set `outcome`. Of the calls that run side by side, one uploads and the others wait."""
        while not self._uploading.acquire(blocking=False):
            yield Sleep(0.02)
        try:
            with report_recoverable_errors():
                self.outcome = self.outcome or (yield from self._url(session))
        except Refusal as refusal:
            self.outcome = refusal
        finally:
            self._uploading.release()

    def _url(self, session: Session) -> Flow[str]:
        if not self._data:
            if not (self._link.lower().startswith("https:") and secure_url(self._link)):
                raise Refusal("It has no content and no https URL.")
            return self._link
        if not self._media_type.startswith(f"{self.kind}/"):
            raise Refusal(f"Its media type is {self._media_type!r:.40}, and not {self.kind}/….")
        if len(self._data) * (1 if isinstance(self._data, bytes) else 0.75) > MAX_MEGABYTES * 1e6:
            raise Refusal(f"It is larger than {MAX_MEGABYTES} MB.")
        content = yield from block(lambda: _decode(self._data))
        return (yield from upload(session, content, self._media_type, None, bool(self._expired)))


class NotUploaded(Exception):
    """Its argument is an `Attachment`. Run that one's `upload`, and try again."""


def by_message(messages: Iterable[Any]) -> dict[object, list[Attachment]]:
    """Return the attachments of the user's messages, by each message's id."""
    return {m.id or id(m): [*filter(None, _blocks(m))] for m in messages if m.type == "human"}


def with_urls(value: Any, attachments: Sequence[Attachment], field: str = "") -> Any:
    """Replace the references in a call's URL fields. Raises `Refusal` or `NotUploaded`."""
    if isinstance(value, dict):
        return {name: with_urls(each, attachments, name) for name, each in value.items()}
    if isinstance(value, list):
        return [with_urls(each, attachments, field) for each in value]
    is_url = field.endswith(("url", "urls"))
    if is_url and str(value).lower().startswith("data:"):
        raise Refusal(f"{field} must be an https URL or attachment:N, not the file's content.")
    reference = is_url and _REFERENCE.fullmatch(str(value))
    if not reference:
        return value
    known = {str(number): each for number, each in enumerate(attachments, 1)}
    name, attachment = f"attachment:{reference[1]:.20}", known.get(reference[1])
    wanted = next((kind for kind in _KINDS if kind in field.replace("mask", "image")), None)
    if attachment is None or wanted not in (None, attachment.kind):
        listed = ", ".join(f"attachment:{n} ({each.kind})" for n, each in known.items())
        raise Refusal(
            f"{field} needs an attached {wanted or 'file'}, and {name} is not one. The user has "
            f"attached: {listed or 'nothing'}. Use one of those, or ask the user for the file."
        )
    if attachment.outcome is None:
        raise NotUploaded(attachment)
    if isinstance(attachment.outcome, Refusal):
        raise Refusal(f"{name} cannot be used. {attachment.outcome} Ask the user for another file.")
    return attachment.outcome


def labelled(message: Any, attached: Mapping[object, list[Attachment]]) -> Any:
    """Return a message of the model's input with `[attachment:N]` before each attachment."""
    blocks = _blocks(message)
    if not any(blocks) or sum(map(bool, blocks)) != len(attached.get(message.id, ())):
        return message  # It is not as the user sent it, so a label could name the wrong file.
    number = sum(map(len, [*attached.values()][: [*attached].index(message.id)]))
    content = []
    for given, attachment in zip(message.content, blocks, strict=True):
        number += bool(attachment)
        label = {"type": "text", "text": f"[attachment:{number}]"}
        content += [label, given] if attachment else [given]
    return message.model_copy(update={"content": content})


def unlabelled(message: Any) -> Any:
    if isinstance(message.content, str):
        return message
    texts = (each.get("text") if isinstance(each, dict) else "" for each in message.content)
    kept = [b for b, t in zip(message.content, texts, strict=True) if not _LABEL.fullmatch(str(t))]
    return message.model_copy(update={"content": kept})


def _blocks(message: Any) -> list[Attachment | None]:
    content = [] if isinstance(message.content, str) else message.content
    found = (Attachment(each) if isinstance(each, dict) else None for each in content)
    return [each if each and each.kind else None for each in found]


def _first(fields: Mapping[str, Any], *names: str) -> str | bytes:
    values = (fields.get(name) for name in names)
    return next((value for value in values if value and isinstance(value, str | bytes)), "")


def _decode(data: str | bytes) -> bytes:
    """Line breaks, the URL-safe alphabet and missing padding are all common."""
    if isinstance(data, bytes):
        return data
    text = "".join(data.split()).rstrip("=")
    try:
        return base64.b64decode((text or "?") + "=" * (-len(text) % 4), "-_", validate=True)
    except ValueError:
        raise Refusal("Its content is not valid base64.") from None
