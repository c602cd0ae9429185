"""How a tool call ended, and how that is put to a model."""

import base64
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from .._codec import Json, NotJsonError, dumps, from_json, jsonable
from .._errors import UnstorableResultError
from .._text import logger, printable
from .._usage import Tokens
from .._values import rebuild
from .._values.classes import classes_in
from .._values.encode import encode
from .._values.packed import shape_and_types
from .._values.plain import is_plain
from .._values.shape import ReadError, holds_iterator, read_shape, shown

# About 50,000 tokens: room for any result that a model can use, and under every provider's cap.
_MAX_TEXT = 200_000
# The strictest provider takes 5 MB of base64.
_MAX_IMAGE = 3_750_000
_BINARY = "application/octet-stream"
_TOO_DEEP = ("Circular reference", "Maximum serialization depth")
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
    # Set where `value` alone would not give back what the tool returned. Its "value" is the result with its types,
    # and without one, `value` is exactly the result. Its "text" is the result's `str`, if a model was shown that.
    # Its "lacks" are the kinds of the parts that are not stored.
    _exact: Json = field(default=None, repr=False, compare=False)
    # The very object that the tool returned, as a tuple of one. Only the attempt that ran the tool has it.
    _original: tuple[object, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def of(cls, tool: str, result: object, *, extra: Json = None) -> "Outcome":
        """The outcome for a result that only a model gets. Its JSON is recorded, with the items of any iterator.

        Raises:
            UnstorableResultError: The result has no JSON form, or reading it raised.
        """
        if is_plain(result):
            return cls(value=result, extra=extra)
        if isinstance(result, bytes | bytearray | memoryview):
            raw = bytes(result)
            text = base64.b64encode(raw).decode()
            return cls(value=text, media_type=_media_type(raw), extra=extra, _original=(result,))
        with cls.reading(tool, result):
            try:
                shape, result = read_shape(result)
            except ReadError as error:  # A generator's code is the rest of the tool's body.
                raised = f"{type(error.__cause__).__name__}: {error.__cause__}"
                return cls(value=f"`{tool}` ran, but reading its result raised {raised}", failed=True, extra=extra)
        return cls(value=shape, extra=extra, _original=(result,))

    @classmethod
    def exact(cls, tool: str, result: object, *, extra: Json = None, warn: bool = True) -> "Outcome":
        """The outcome for a result that Python code gets, through `as_type`: equal, and of the same type.

        Nothing in it is consumed. A secret or an iterator is not recorded, and with `warn` a warning names it.

        Raises:
            UnstorableResultError: The result holds an object that cannot be stored.
        """
        if is_plain(result):
            return cls(value=result, extra=extra)
        with cls.reading(tool, result):
            shape, encoded = shape_and_types(result, _result_of(tool))
        if warn:
            encoded.warn()
        lacks = sorted({loss.kind for loss in encoded.losses} - {"inexact"})
        exact = {"value": encoded.json} | ({"lacks": lacks} if lacks else {})
        return cls(value=shape, extra=extra, _exact=exact, _original=(result,))

    @classmethod
    def of_sdk_tool(cls, tool: str, result: object) -> "Outcome":
        """The outcome for a result that an SDK gets back, through `for_sdk`, and shows to the model as JSON.

        Raises:
            UnstorableResultError: The result has no JSON form, or reading it raised.
        """
        outcome = cls.of(tool, result)
        if not outcome._original:
            return outcome if outcome.failed or outcome.is_plain else replace(outcome, _exact={})
        if outcome._original[0] is not result:
            message = "The result of `%s` holds an iterator. The model is shown its items, so a list takes its place."
            logger.warning(message, printable(tool))
        encoded = encode(outcome._original[0], _result_of(tool))
        encoded.warn()
        return replace(outcome, _exact={"value": encoded.json})

    @classmethod
    def of_sdk_tool_as_text(cls, tool: str, result: object, declared: Any) -> "Outcome":
        """As `of_sdk_tool`, for an SDK that shows the model `str(result)`. Any object will do, and none is consumed."""
        if is_plain(result):
            outcome = cls(value=result)
            return outcome if declared in (Any, str, None) and outcome.is_plain else replace(outcome, _exact={})
        try:
            text = str(result)
        except Exception as error:  # noqa: BLE001 - the SDK would fail on this record in every retry
            logger.warning(
                "The result of `%s` has no text (%s), so its JSON takes its place.",
                printable(tool),
                type(error).__name__,
            )
            return cls(value=shown(result))
        encoded = encode(result, _result_of(tool))
        encoded.warn()
        exact = {"value": encoded.json}
        if encoded.losses or encoded.classes - classes_in(declared):  # A replay may be unable to rebuild it.
            exact["text"] = text
        return cls(value=shown(result), _exact=exact, _original=(result,))

    @classmethod
    def unrecorded(cls, result: object) -> "Outcome":
        """The outcome for any result in a run with `durable=False`. `for_sdk` gives the result back untouched."""
        value = shown(result) if holds_iterator(result) else jsonable(result)
        return cls(value=value, _exact={}, _original=(result,))

    @staticmethod
    @contextmanager
    def reading(tool: str, result: object) -> Iterator[None]:
        """Turn whatever reading a result raises into `UnstorableResultError`, which becomes the call's outcome."""
        try:
            yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, NotJsonError) else error
            if isinstance(cause, RecursionError) or str(cause).startswith(_TOO_DEEP):
                what = f"The result of `{tool}` contains itself, or is nested too deep to be stored"
            elif isinstance(error, NotJsonError):
                held = "" if str(error) == type(result).__qualname__ else f" inside a `{type(result).__qualname__}`"
                what = f"`{tool}` returned a `{error}`{held}, which cannot be stored"
            else:
                what = f"Reading the result of `{tool}` raised {type(error).__name__}, so it cannot be stored"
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
        """What the tool returned, if its types are known. Plain JSON is given the `declared` type, where it fits."""
        if self._original:
            return self._original[0]
        if self._exact:
            return rebuild.for_python(self._exact["value"], self.value, declared)
        return from_json(self.value, declared)

    def _as_python(self, declared: Any) -> Any:
        """As `as_type`, but bytes are bytes again."""
        return base64.b64decode(self.value) if self.media_type and not self._original else self.as_type(declared)

    def for_sdk(self, otherwise: Callable[[], object]) -> object:
        """The result that `of_sdk_tool` was given.

        `otherwise` makes the result from `value` if that is all there is: for short, plain JSON, for an error, and for
        a record of format 1. It also serves, with a warning, if a class that the result needs is no longer loaded.
        """
        if self._exact is None:
            return otherwise()
        if self._original or not self._exact:
            return self._original[0] if self._original else self.value
        return rebuild.for_sdk_as_json(self._exact["value"], otherwise)

    def for_sdk_as_text(self, otherwise: Callable[[], object], declared: Any) -> object:
        """As `for_sdk`, for `of_sdk_tool_as_text`. What cannot be rebuilt keeps its `str`, and raises on other use."""
        if self._original or not self._exact:
            return self.for_sdk(otherwise)
        return rebuild.for_sdk_as_text(self._exact["value"], self.value, declared, self._exact.get("text"))

    @property
    def text(self) -> str:
        """The result as a model should read it: text as it is, anything else as JSON, and a preview if too long."""
        if self.media_type:
            return _describe(base64.b64decode(self.value), self.media_type)
        return fit(self._whole_text)


def _result_of(tool: str) -> str:
    return f"the result of `{tool}`"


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
