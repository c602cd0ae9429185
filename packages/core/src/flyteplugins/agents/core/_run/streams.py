"""Telling whether a model can stream. A job streams for those who watch it, and must not fail because of that."""

import re
import time

from .._text import logger, printable
from .failure import causes

_STREAM = re.compile(r"\bstream", re.IGNORECASE)
_ENDED_EARLY = re.compile(r"\bstream.* (ended (before|without)|before any terminal event)\b", re.IGNORECASE)
_UNSUPPORTED = re.compile("support|implement", re.IGNORECASE)
_PLAIN_MINUTES = 15


def can_stream(model: object, *, plain: str, streamed: str) -> bool:
    """Whether a model's `streamed` method stands for its `plain` one.

    It does not if a subclass has overridden only the plain method, because a stream would bypass that code.
    """
    for owner in (model, *type(model).__mro__):
        if defined := getattr(owner, "__dict__", {}).keys() & {plain, streamed}:
            return streamed in defined
    return False


def is_unusable(error: Exception, handled: BaseException | None) -> bool:
    """Whether an error says that a stream was refused, unreadable or unfinished, so that a plain request may work.

    SDKs have no types for these. A `KeyError` is what LiteLLM's OpenRouter client makes of a reply that is no stream.
    `handled` is as in `failure.classify`.
    """
    if any(isinstance(cause, NotImplementedError | AssertionError | KeyError) for cause in causes(error, handled)):
        return True
    text = str(error)
    is_bad_request = any(getattr(error, name, None) in (400, 422) for name in ("status_code", "code"))
    return bool(_STREAM.search(text) and (is_bad_request or _UNSUPPORTED.search(text) or _ENDED_EARLY.search(text)))


class StreamlessModels:
    """The models that have lately given no usable stream. Each such request may be paid for, but a fault may pass."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def __contains__(self, model: str) -> bool:
        return model in self._until and time.time() < self._until[model]

    def add(self, model: str, error: Exception) -> None:
        self._until[model] = time.time() + 60 * _PLAIN_MINUTES
        logger.warning(
            "The model %r gave no usable stream (%s), so it gets plain requests for %d minutes.",
            model,
            printable(str(error) or type(error).__name__),
            _PLAIN_MINUTES,
        )
