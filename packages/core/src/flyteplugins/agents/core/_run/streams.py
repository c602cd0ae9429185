"""Telling whether a model can stream. A job streams for those who watch it, and must not fail because of that."""

import re

from .failure import causes

_STREAM = re.compile(r"\bstream", re.IGNORECASE)
_UNSUPPORTED = re.compile("support|implement", re.IGNORECASE)


def can_stream(model: object, *, plain: str, streamed: str) -> bool:
    """Whether a model's `streamed` method stands for its `plain` one.

    It does not if a subclass has overridden only the plain method, because a stream would bypass that code.
    """
    for owner in (model, *type(model).__mro__):
        if defined := getattr(owner, "__dict__", {}).keys() & {plain, streamed}:
            return streamed in defined
    return False


def is_refusal(error: Exception) -> bool:
    """Whether an error says that the model, or its provider, takes only plain requests."""
    if any(isinstance(cause, NotImplementedError | AssertionError) for cause in causes(error)):
        return True
    is_bad_request = any(getattr(error, name, None) in (400, 422) for name in ("status_code", "code"))
    return bool(_STREAM.search(str(error)) and (is_bad_request or _UNSUPPORTED.search(str(error))))
