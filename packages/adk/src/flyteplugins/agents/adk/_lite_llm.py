"""Checking the streams of `LiteLlm`, which is known here by name because importing it needs an optional package."""

from typing import Any

from google.adk.models import BaseLlm

from flyteplugins.agents.core.adapter import CheckedChatStream


def can_check_stream(model: BaseLlm) -> bool:
    """The check needs a copy of the model, so a subclass of `LiteLlm` would lose any state that it keeps."""
    return not any(map(_is_lite_llm, type(model).__mro__[1:]))


def with_checked_stream(model: BaseLlm) -> BaseLlm:
    if not _is_lite_llm(type(model)):
        return model
    return model.model_copy(update={"llm_client": _CheckingClient(vars(model)["llm_client"])})


def _is_lite_llm(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("google.adk.models.lite_llm", "LiteLlm")


class _CheckingClient:
    def __init__(self, client: Any) -> None:
        self._client = client

    async def acompletion(self, **request: Any) -> CheckedChatStream:
        return CheckedChatStream(await self._client.acompletion(**request))
