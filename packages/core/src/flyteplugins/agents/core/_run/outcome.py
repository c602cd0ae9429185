"""How a tool call ended, and how that is put to a model."""

import base64
import re
from dataclasses import dataclass, field
from typing import Any

from .._codec import Json, NotJsonError, dumps, from_json, to_json
from .._errors import UnstorableResultError
from .._usage import Tokens

# About 50,000 tokens: room for any result that a model can use, and under every provider's cap.
_MAX_TEXT = 200_000
# The strictest provider takes 5 MB of base64.
_MAX_IMAGE = 3_750_000
_BINARY = "application/octet-stream"
_NOTE = re.compile(r"\n\[Preview: the first [\d,]+ of [\d,]{1,20} characters\.\]")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of a tool call, or with `failed` the text of its error.

    With a `media_type`, `value` is bytes in base64. `extra` is the adapter's own, for what else replay must restore.
    `tokens` is what the call has used: the adapter gives any that no nested run has counted, and theirs are added.
    """

    value: Json
    failed: bool = False
    media_type: str | None = None
    extra: Json = None
    tokens: Tokens = field(default_factory=Tokens)
    replayed: bool = False
    # The result with its Python types, where `value` alone would not give back an equal one.
    _exact: Json = field(default=None, repr=False, compare=False)
    # The very object that the tool returned, as a tuple of one. Only the attempt that ran the tool has it.
    _original: tuple[object, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def of(cls, tool: str, result: object, *, extra: Json = None) -> "Outcome":
        """The outcome for a value that `tool` returned."""
        if isinstance(result, bytes | bytearray | memoryview):
            raw = bytes(result)
            return cls(value=base64.b64encode(raw).decode(), media_type=_media_type(raw), extra=extra)
        try:
            return cls(value=to_json(result), extra=extra)
        except NotJsonError as error:
            held = "" if str(error) == type(result).__qualname__ else f" inside a `{type(result).__qualname__}`"
            what = f"`{tool}` returned a `{error}`{held}, which cannot be stored"
            if str(error.__cause__).startswith(("Circular reference", "Maximum serialization depth")):
                what = f"The result of `{tool}` contains itself, or is nested too deep to be stored"
            raise unstorable(what, "Return text, bytes, JSON values, a dataclass or a pydantic model.") from error

    @property
    def is_image(self) -> bool:
        """Whether `value` is an image that every provider takes."""
        return bool(self.media_type and self.media_type.startswith("image/")) and len(self.value) <= _MAX_IMAGE * 4 / 3

    @property
    def is_plain(self) -> bool:
        """Whether `value` can go to a model as it is: it is not bytes, and not too long."""
        return not self.media_type and len(self._whole_text) <= _MAX_TEXT

    @property
    def _whole_text(self) -> str:
        return self.value if isinstance(self.value, str) else dumps(self.value)

    def as_type(self, declared: Any) -> Any:
        """`value` as the type that the tool declares, where it fits; otherwise as it is."""
        return from_json(self.value, declared)

    def _as_python(self, declared: Any) -> Any:
        """As `as_type`, but bytes are bytes again."""
        return base64.b64decode(self.value) if self.media_type else self.as_type(declared)

    @property
    def text(self) -> str:
        """The result as a model should read it: text as it is, anything else as JSON, and a preview if too long."""
        if self.media_type:
            return _describe(base64.b64decode(self.value), self.media_type)
        return fit(self._whole_text)


def unstorable(what: str, advice: str) -> UnstorableResultError:
    return UnstorableResultError(
        f'{what}. {advice} The call did run, so a retry stops here and does not repeat it; on_drift="rerun" runs it '
        "again."
    )


def fit(text: str) -> str:
    """Text that a provider accepts: valid UTF-8, and cut with a note if it is too long."""
    if len(text) > _MAX_TEXT and not _NOTE.fullmatch(text, _MAX_TEXT):  # A preview may come by a second time.
        text = f"{text[:_MAX_TEXT]}\n[Preview: the first {_MAX_TEXT:,} of {len(text):,} characters.]"
    return text.encode("utf-8", "backslashreplace").decode()


def _media_type(raw: bytes) -> str:
    if raw.startswith(b"RIFF") and raw[8:12] == b"WEBP":
        return "image/webp"
    signatures = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}
    return next((f"image/{kind}" for start, kind in signatures.items() if raw.startswith(start)), _BINARY)


def _describe(raw: bytes, media_type: str) -> str:
    if media_type == _BINARY and b"\0" not in raw:
        try:
            return fit(raw.decode())
        except UnicodeDecodeError:
            pass
    return f"[Preview: {len(raw):,} bytes of {media_type}, starting with {raw[:32].hex(' ')}.]"
