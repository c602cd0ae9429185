"""Send a tool's result as JSON where ADK's model would refuse it. Otherwise every retry would fail on its record."""

import json

from google.adk.models import BaseLlm, Gemini
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from flyteplugins.agents.core.adapter import Outcome

from . import _sdk


def sendable(request: LlmRequest, model: BaseLlm) -> LlmRequest:
    """Return the request, or a copy in which each result that `model` cannot serialize is plain JSON."""
    is_gemini = isinstance(model, Gemini)
    if not is_gemini and not any(cls.__name__ == "AnthropicLlm" for cls in type(model).__mro__):
        return request
    contents = [_content(content, is_gemini) for content in request.contents]
    is_same = all(new is old for new, old in zip(contents, request.contents, strict=True))
    return request if is_same else request.model_copy(update={"contents": contents})


def _content(content: types.Content, is_gemini: bool) -> types.Content:
    parts = [_part(part, is_gemini) for part in content.parts or ()]
    is_same = all(new is old for new, old in zip(parts, content.parts or (), strict=True))
    return content if is_same else content.model_copy(update={"parts": parts})


def _part(part: types.Part, is_gemini: bool) -> types.Part:
    if (result := part.function_response) is None:
        return part
    fields = result.response or {}
    if not is_gemini and fields.keys() == {"result"} and not isinstance(fields["result"], dict | list):
        return part  # ADK sends Anthropic the `str` of such a result.
    try:
        json.dumps(_sdk.as_gemini_sends(result) if is_gemini else fields)
    except (TypeError, ValueError):
        shown = Outcome.of(result.name or "", fields).value
        return part.model_copy(update={"function_response": result.model_copy(update={"response": shown})})
    return part
