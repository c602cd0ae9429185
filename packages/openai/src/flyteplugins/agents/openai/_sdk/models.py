"""The SDK's connection pool, and the insides of its streams."""

import asyncio
import copy
from typing import Any

import httpx2
from openai import AsyncOpenAI, DefaultAsyncHttpx2Client
from openai.types.responses import Response

from flyteplugins.agents.core.adapter import CheckedChatStream, private_names

with private_names("openai-agents", adapter="openai") as require:
    from agents import Model, OpenAIChatCompletionsModel, OpenAIResponsesModel, OpenAIResponsesWSModel, Usage
    from agents.models import openai_provider
    from agents.usage import _extract_raw_usage_snapshot, _response_usage_to_usage

    require(openai_provider, "_http_client")
    require(OpenAIResponsesModel, "_client")
    require(OpenAIChatCompletionsModel, "_fetch_response")
    require(Model, "_get_request_settings", "_cleanup_on_run_end")

_LITELLM = "agents.extensions.models.litellm_model", "LitellmModel"  # Importing it needs an optional package.
_pools: dict[asyncio.AbstractEventLoop, httpx2.AsyncClient] = {}


def with_pool_for_this_loop(model: Model) -> Model:
    """Return a model with a connection pool for this event loop. The SDK's shared pool works only on its first loop.

    Each attempt of a sync task has a loop of its own.
    """
    client = getattr(model, "_client", None)
    if not isinstance(client, AsyncOpenAI) or client._client is not openai_provider._http_client:
        return model
    if isinstance(model, OpenAIResponsesWSModel):  # The SDK keeps one of these per loop.
        return model
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        for closed in [other for other in list(_pools) if other.is_closed()]:
            _pools.pop(closed, None)
        _pools[loop] = DefaultAsyncHttpx2Client()
    copied = copy.copy(model)
    vars(copied)["_client"] = client.with_options(http_client=_pools[loop])
    return copied


def with_checked_stream(model: Model) -> Model | None:
    """Return a model that fails if its stream is not whole, or `None` if there is no way to tell.

    A chat model has to be copied for that, which a subclass may not survive.
    """
    if isinstance(model, OpenAIResponsesModel):  # Its stream ends with the whole response.
        return model
    is_litellm = (type(model).__module__, type(model).__name__) == _LITELLM
    if not (is_litellm or type(model) is OpenAIChatCompletionsModel) or "stream_response" in vars(model):
        return None
    original: Any = model

    async def fetch(*args: Any, **kwargs: Any) -> tuple[Response, CheckedChatStream]:
        response, stream = await original._fetch_response(*args, **kwargs)
        return response, CheckedChatStream(stream)

    copied = copy.copy(model)
    vars(copied)["_fetch_response"] = fetch
    return copied


def stream_usage(response: Response) -> Usage:
    return _response_usage_to_usage(response.usage)


def raw_stream_usage(response: Response) -> dict[str, Any] | None:
    return _extract_raw_usage_snapshot(response)
