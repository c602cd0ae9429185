"""Telling a model's whole stream from half of one, which ADK takes for an answer."""

from typing import Any

from google.adk.models import BaseLlm, Gemini
from google.adk.models.llm_response import LlmResponse

from flyteplugins.agents.core.adapter import CheckedChatStream

_LITELLM = "google.adk.models.lite_llm", "LiteLlm"  # Importing it needs an optional package.


def with_checked_stream(model: BaseLlm) -> BaseLlm | None:
    """Return a model whose stream fails or `was_cut_off` if it is not whole, or `None` if there is no way to tell.

    `LiteLlm` has to be copied for that, so a subclass of it would lose any state that it keeps.
    """
    if (type(model).__module__, type(model).__name__) == _LITELLM:
        return model.model_copy(update={"llm_client": _CheckingClient(vars(model)["llm_client"])})
    return model if _ends_with_a_reason(model) else None


def was_cut_off(model: BaseLlm, last: LlmResponse) -> bool:
    return _ends_with_a_reason(model) and not (last.finish_reason or last.error_code)


def _ends_with_a_reason(model: BaseLlm) -> bool:
    return isinstance(model, Gemini) and not model.use_interactions_api


class _CheckingClient:
    def __init__(self, client: Any) -> None:
        self._client = client

    async def acompletion(self, **request: Any) -> CheckedChatStream:
        return CheckedChatStream(await self._client.acompletion(**request))
