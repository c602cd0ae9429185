"""Convert the Messages API's requests and streams to and from core's records."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence

from flyteplugins.agents.core import Tokens
from flyteplugins.agents.core.adapter import Answer, Call, Json, Prompt

from . import _cli

SERVER = "flyte"
_TOOL_PREFIX = f"mcp__{SERVER}__"
_START_EVENT_FIELDS = ("id", "type", "role", "model")


def wire_name(name: str) -> str:
    """Return the CLI's name for a tool that was given in `tools=`."""
    return _TOOL_PREFIX + name


def to_prompt(body: Json, instructions: object, settings: object, new_prompts: Sequence[str] = ()) -> Prompt:
    """Describe a request for drift checks by the user's options, since the CLI's prompt has dates, paths and ids."""
    return Prompt(
        model=body["model"],
        instructions=instructions,
        settings=settings,
        tools={tool["name"].removeprefix(_TOOL_PREFIX): _definition(tool) for tool in body.get("tools", ())},
        messages=[[*sorted(latest_results(body["messages"])), *new_prompts]],
    )


def _definition(tool: Json) -> Json:
    description = tool.get("description") if tool["name"].startswith("mcp__") else None
    return [description, tool.get("input_schema")]


def blocks(message: Json) -> list[Json]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def map_text(content: Json, change: Callable[[str], str]) -> Json:
    """Apply `change` to each text in a message, a block or a list of those, including the texts of tool results."""
    if isinstance(content, str):
        return change(content)
    if isinstance(content, list):
        return [map_text(part, change) for part in content]
    if isinstance(content, dict):
        return content | {name: map_text(content[name], change) for name in ("content", "text") if name in content}
    return content


def latest_results(messages: list[Json]) -> dict[str, Json]:
    """Return the tool results after the last answer, by the id of their call."""
    results: dict[str, Json] = {}
    for message in reversed(messages):
        if message["role"] == "assistant":
            break
        results |= {block["tool_use_id"]: block for block in blocks(message) if block["type"] == "tool_result"}
    return results


def is_call(block: Json) -> bool:
    """Whether a block is a call that is recorded as a step. Handing over the structured output is not."""
    return bool(block["type"] == "tool_use" and block["name"] != _cli.OUTPUT_TOOL)


def to_answer(message: Json, sent: Json = None) -> Answer:
    """Convert a response message. `sent` is what its request added to the history."""
    content = message["content"]
    calls = filter(is_call, content)
    return Answer(
        payload={"message": message, "sent": sent},
        text="".join(block["text"] for block in content if block["type"] == "text"),
        calls=[Call(block["id"], block["name"].removeprefix(_TOOL_PREFIX), block["input"]) for block in calls],
        tokens=to_tokens(message.get("usage") or {}),
    )


def to_tokens(usage: Mapping[str, Json], requests: int = 1) -> Tokens:
    kinds = ("input", "cache_creation_input", "cache_read_input", "output")
    fresh, written, read, output = (usage.get(f"{kind}_tokens") or 0 for kind in kinds)
    return Tokens(
        requests=requests,
        input_tokens=fresh + written + read,
        output_tokens=output,
        cached_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
    )


def from_events(events: list[Json]) -> Json:
    """Assemble the message from the events of a complete stream."""
    message: Json = {}
    arguments: dict[int, str] = {}
    for event in events:
        match event["type"]:
            case "message_start":
                message = {**event["message"], "content": []}
            case "content_block_start":
                message["content"].append(dict(event["content_block"]))
            case "content_block_delta" if event["delta"]["type"] == "input_json_delta":
                arguments[event["index"]] = arguments.get(event["index"], "") + event["delta"]["partial_json"]
            case "content_block_delta":
                _extend(message["content"][event["index"]], event["delta"])
            case "message_delta":
                counted = {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
                rest = {name: part for name, part in event.items() if name not in ("type", "delta")}
                message |= {**rest, **event["delta"], "usage": {**message.get("usage", {}), **counted}}
    for index, text in arguments.items():
        # Arguments that the token limit cut short stay text, for the CLI to refuse as it would have.
        message["content"][index]["input"] = Call("", "", text).args
    return message


def _extend(block: Json, delta: Json) -> None:
    for name, part in delta.items():
        if name == "citation":
            block["citations"] = [*(block.get("citations") or ()), part]
        elif name != "type" and isinstance(part, str):
            block[name] = part if name == "signature" else (block.get(name) or "") + part


def opening_event(message: Json) -> Json:
    known = {name: message[name] for name in (*_START_EVENT_FIELDS, "usage") if name in message}
    return {"type": "message_start", "message": {**known, "content": [], "stop_reason": None, "stop_sequence": None}}


def closing_events(message: Json, first_block: int) -> Iterator[Json]:
    """Yield the stream events of a message, from `first_block` to the end."""
    for index, block in list(enumerate(message["content"]))[first_block:]:
        empty, deltas = _split_into_deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    rest = {name: part for name, part in message.items() if name not in (*_START_EVENT_FIELDS, "content", "usage")}
    # The API has some of the others in the delta and some beside it, and the record does not say which.
    beside = {name: part for name, part in rest.items() if name not in ("stop_reason", "stop_sequence")}
    yield {**beside, "type": "message_delta", "delta": rest, "usage": message.get("usage", {})}
    yield {"type": "message_stop"}


def _split_into_deltas(block: Json) -> tuple[Json, list[Json]]:
    if "input" in block:
        text = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"])
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": text}]
    names = [name for name in ("text", "thinking", "signature") if name in block]
    if block["type"] not in ("text", "thinking"):
        return {}, []
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
