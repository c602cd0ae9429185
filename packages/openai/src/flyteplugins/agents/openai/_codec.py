"""Convert the SDK's requests and responses to and from core's records."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import agents
import pydantic
from agents import FunctionTool, ItemHelpers, ModelResponse, ModelSettings, Usage
from agents.usage import deserialize_usage, serialize_usage
from openai.types.responses import Response, ResponseOutputItem

from flyteplugins.agents.core import Tokens, fingerprint
from flyteplugins.agents.core.adapter import Answer, Call, Json, Prompt, to_json

from . import _sdk

# These settings affect only how a request is sent, and may hold credentials, so drift checks ignore them.
_TRANSPORT = {"extra_headers", "extra_query", "retry", "timeout", "preserve_raw_usage"}
_IGNORED_KEYS = {"prompt_cache_key", "api_key", "headers", "authorization", "server_url"}
# The calls that do not name their tool.
_UNNAMED: dict[str, type[agents.Tool]] = {
    "shell_call": agents.ShellTool,
    "local_shell_call": agents.LocalShellTool,
    "apply_patch_call": agents.ApplyPatchTool,
}


def to_prompt(model: str, request: Mapping[str, Any]) -> Prompt:
    tools = dict(map(_definition, request["tools"]))
    tools |= {h.tool_name: [h.tool_description, h.input_json_schema] for h in request["handoffs"]}
    schema, messages = request["output_schema"], request["input"]
    return Prompt(
        model=model,
        instructions=[request["system_instructions"], request.get("prompt")],
        tools=tools,
        settings=[_settings(request["model_settings"]), schema and not schema.is_plain_text() and schema.json_schema()],
        messages=[messages] if isinstance(messages, str) else messages,
    )


def _definition(tool: agents.Tool) -> tuple[str, object]:
    if isinstance(tool, FunctionTool):
        return tool.qualified_name, [tool.description, tool.params_json_schema]
    if isinstance(tool, agents.HostedMCPTool):
        return f"{tool.name}:{tool.tool_config['server_label']}", without_ignored_keys(tool.tool_config)
    if isinstance(tool, agents.CustomTool):
        return tool.name, tool.tool_config
    if isinstance(tool, agents.ShellTool) and tool.executor:
        return tool.name, tool.environment
    if isinstance(tool, agents.LocalShellTool | agents.ApplyPatchTool | agents.ComputerTool):
        return tool.name, None
    return tool.name, tool


def _settings(settings: ModelSettings) -> dict[str, object]:
    values = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings) if f.name not in _TRANSPORT}
    values["extra_args"] = without_ignored_keys(settings.extra_args or {}) or None
    return {name: value for name, value in values.items() if value is not None}


def without_ignored_keys(values: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in values.items() if name not in _IGNORED_KEYS}


def cache_key(run_id: str) -> str:
    return fingerprint({"run": run_id})[:32]


def to_answer(response: ModelResponse, tools: Sequence[agents.Tool], envelope: Json = None) -> Answer:
    usage = response.usage
    payload: dict[str, Any] = {
        "output": [_dump(item) for item in response.output],
        "usage": serialize_usage(usage),
        "response_id": response.response_id,
        "request_id": response.request_id,
        "raw_usage": response.raw_usage,
        "envelope": envelope or None,
    }
    return Answer(
        payload={name: value for name, value in payload.items() if value is not None},
        text="".join(ItemHelpers.extract_text(item) or "" for item in response.output),
        calls=find_calls(payload["output"], tools),
        tokens=dataclasses.replace(to_tokens(usage), requests=usage.requests or 1),
    )


def find_calls(output: Sequence[Json], tools: Sequence[agents.Tool] | None = None) -> list[Call]:
    """Return the calls in a response that are for this process to run. The `tools` on offer give them their names."""
    calls = []
    for item in output:
        kind = item.get("type")
        if kind in ("function_call", "custom_tool_call") or (kind in _UNNAMED and tools is None):
            calls.append(to_call(item))
        elif kind in _UNNAMED:
            # A shell without an executor is hosted, and the provider has run the call.
            local = (one for one in tools or () if isinstance(one, _UNNAMED[kind]) and getattr(one, "executor", True))
            calls += [dataclasses.replace(to_call(item), name=one.name) for one in local][:1]
    return calls


def to_call(raw: object) -> Call:
    """Describe a call of any kind, or a hosted MCP server's request to approve one."""
    item = _dump(raw)
    name, namespace = item.get("name") or item["type"].removesuffix("_call"), item.get("namespace")
    if "arguments" in item:
        args = item["arguments"]
    else:
        args = (
            item.get("action")
            or item.get("operation")
            or {key: item[key] for key in ("input", "operations") if key in item}
        )
    return Call(
        item.get("call_id") or item.get("id") or "",
        f"{namespace}.{name}" if namespace and namespace != name else name,
        args,
    )


def operation_args(operation: agents.ApplyPatchOperation) -> Json:
    return {name: value for name in ("type", "path", "diff", "move_to") if (value := getattr(operation, name))}


def _dump(item: object) -> Json:
    # Only the fields that were set, since the SDK sends exactly those back to the provider.
    if isinstance(item, pydantic.BaseModel):
        return item.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False)
    return to_json(item)


def from_answer(answer: Answer) -> ModelResponse:
    payload = answer.payload
    response = ModelResponse(
        output=[],
        usage=deserialize_usage(payload["usage"]),
        response_id=payload.get("response_id"),
        request_id=payload.get("request_id"),
        raw_usage=payload.get("raw_usage"),
    )
    # Built as the OpenAI client builds them: without validation, so that fields and items it does not know survive.
    response.output = Response.construct(output=payload["output"]).output
    return response


def from_stream(response: Response, finished: Sequence[ResponseOutputItem]) -> ModelResponse:
    """Assemble a stream's complete response. `finished` are the items of its `output_item.done` events."""
    reasoning = {item.id: item for item in finished if item.type == "reasoning" and item.encrypted_content}
    usage = _sdk.stream_usage(response) if response.usage else Usage(requests=1)
    whole = ModelResponse(output=[], usage=usage, response_id=response.id)
    whole.request_id = getattr(response, "_request_id", None)
    # The last event may lack the encrypted reasoning, or every item.
    whole.output = [
        reasoning.get(item.id, item) if item.type == "reasoning" and not item.encrypted_content else item
        for item in response.output or finished
    ]
    return whole


def to_tokens(usage: Usage) -> Tokens:
    return Tokens(
        requests=usage.requests,
        input_tokens=usage.input_tokens or 0,
        output_tokens=usage.output_tokens or 0,
        cached_tokens=usage.input_tokens_details.cached_tokens or 0,
        cache_write_tokens=getattr(usage.input_tokens_details, "cache_write_tokens", None) or 0,
        reasoning_tokens=usage.output_tokens_details.reasoning_tokens or 0,
    )


def to_sdk_usage(tokens: Tokens) -> Usage:
    return deserialize_usage(
        {
            "requests": tokens.requests,
            "input_tokens": tokens.input_tokens,
            "input_tokens_details": {
                "cached_tokens": tokens.cached_tokens,
                "cache_write_tokens": tokens.cache_write_tokens,
            },
            "output_tokens": tokens.output_tokens,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning_tokens},
            "total_tokens": tokens.total_tokens,
        }
    )
