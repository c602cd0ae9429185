"""Anthropic Messages."""

from collections.abc import Iterator

from ._signatures import sign, verify
from ._transcript import media_type, parse_object
from ._types import Failure, Json, Reply
from ._wire import INPUT_TOKENS, OUTPUT_TOKENS, Answer, Event, Wire, pieces

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class Anthropic(Wire):
    name = "anthropic"

    def read(self) -> None:
        self.transcript.system(_texts(_blocks(self.body.get("system"))))
        for tool in self.body.get("tools") or ():
            if "input_schema" in tool and not tool.get("defer_loading"):  # A model does not see a deferred tool.
                self.transcript.tool(tool["name"], tool["input_schema"])
        for message in self.body["messages"]:
            blocks = _blocks(message["content"])
            match message["role"]:
                case "system":
                    self.transcript.system(_texts(blocks))
                case "user":
                    self._read_user(blocks)
                case "assistant":
                    self._read_assistant(blocks)
                case role:
                    self.transcript.refuse(f"Invalid role {role!r}.")

    def _read_user(self, blocks: list[Json]) -> None:
        for block in blocks:
            if block["type"] == "tool_result":
                content = _blocks(block.get("content"))
                self.transcript.result(block["tool_use_id"], _texts(content), _media(content))
        self.transcript.user(_texts(blocks), _media(blocks))

    def _read_assistant(self, blocks: list[Json]) -> None:
        self.transcript.assistant(_texts(blocks))
        for block in blocks:
            if block["type"] == "tool_use":
                self.transcript.call(block["id"], block["name"], dict(block["input"]))
            elif block["type"] == "thinking" and verify(block.get("signature") or "") != block["thinking"]:
                self.transcript.refuse("Invalid `signature` in `thinking` block.")

    def whole(self, answer: Answer) -> Json:
        content: list[Json] = [{"type": "thinking", "thinking": answer.reasoning, "signature": sign(answer.reasoning)}]
        if answer.has_message:
            content.append({"type": "text", "text": answer.text})
        content.extend(
            {"type": "tool_use", "id": f"toolu_{answer.nonce}_{place}", "name": name, "input": parse_object(args)}
            for place, (name, args) in enumerate(answer.calls)
        )
        return {
            "id": f"msg_{answer.nonce}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": "tool_use" if answer.calls else "end_turn",
            "stop_sequence": None,
            "usage": _usage(answer.reply),
        }

    def events(self, answer: Answer) -> Iterator[Event]:
        message = self.whole(answer)
        usage = {name: count for name, count in message["usage"].items() if "input" in name} | {"output_tokens": 1}
        yield _event("message_start", message={**message, "content": [], "stop_reason": None, "usage": usage})
        yield _event("ping")
        raw_args = (args for _, args in answer.calls)
        for index, block in enumerate(message["content"]):
            empty: Json
            if block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
            elif block["type"] == "text":
                empty = {"text": ""}
                deltas = [{"type": "text_delta", "text": piece} for piece in pieces(block["text"])]
            else:
                empty = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(next(raw_args))]
            yield _event("content_block_start", index=index, content_block={**block, **empty})
            for delta in deltas:
                yield _event("content_block_delta", is_text=block["type"] == "text", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        usage = {name: count for name, count in message["usage"].items() if "output" in name}
        yield _event("message_delta", delta=stop, usage=usage)
        yield _event("message_stop")

    def error(self, failure: Failure) -> Json:
        kind = _ERROR_TYPES.get(failure.status, "api_error" if failure.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": failure.message}}


def _usage(reply: Reply) -> Json:
    """Anthropic leaves cache reads and writes out of `input_tokens`."""
    return {
        "input_tokens": INPUT_TOKENS - reply.cached_tokens - reply.cache_write_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": reply.cache_write_tokens,
        "output_tokens": OUTPUT_TOKENS,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
    }


def _event(name: str, *, is_text: bool = False, **fields: object) -> Event:
    return Event({"type": name, **fields}, name, is_text)


def _blocks(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _texts(blocks: list[Json]) -> list[str]:
    return [block["text"] for block in blocks if block["type"] == "text"]


def _media(blocks: list[Json]) -> list[str]:
    sources = (block["source"] for block in blocks if block["type"] in ("image", "document"))
    return [source.get("media_type") or media_type(source.get("url")) for source in sources]
