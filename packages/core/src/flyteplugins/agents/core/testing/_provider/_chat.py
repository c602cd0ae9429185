"""OpenAI Chat Completions. A model named like Gemini signs its calls, as Google's compatible endpoint does."""

from collections.abc import Iterator

from ._openai import OpenAIWire
from ._signatures import check_thought_signature, sign
from ._transcript import media_type, parse_object, result_text
from ._types import Json
from ._wire import INPUT_TOKENS, OUTPUT_TOKENS, Answer, Event, pieces


class Chat(OpenAIWire):
    name = "chat"

    @property
    def _signs_calls(self) -> bool:
        return "gemini" in self.model.lower()

    def read(self) -> None:
        for tool in self.body.get("tools") or ():
            if tool["type"] == "function":
                self.read_function(tool["function"])
        self.read_format((self.body.get("response_format") or {}).get("json_schema") or {})
        for message in self.body["messages"]:
            texts, media = _content(message.get("content") or "")
            match message["role"]:
                case "system" | "developer":
                    self.transcript.system(texts)
                case "user":
                    self.transcript.user(texts, media)
                case "assistant":
                    self.transcript.assistant(texts)
                    for call in message.get("tool_calls") or ():
                        self._read_call(call)
                case "tool":
                    texts = [result_text(found) if (found := parse_object(text)) else text for text in texts]
                    self.transcript.result(message["tool_call_id"], texts, media)
                case role:
                    self.transcript.refuse(f"Invalid role {role!r}.")

    def _read_call(self, call: Json) -> None:
        name = call["function"]["name"]
        first = self.transcript.call(call["id"], name, parse_object(call["function"]["arguments"]))
        if self._signs_calls:
            signature = (call.get("extra_content") or {}).get("google", {}).get("thought_signature")
            check_thought_signature(self.transcript, name, signature, first=first)

    def whole(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text if answer.has_message else None}
        if answer.calls:
            message["tool_calls"] = self._calls(answer)
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
        return {**self._envelope(answer, "chat.completion"), "choices": [choice], "usage": _usage(answer)}

    def events(self, answer: Answer) -> Iterator[Event]:
        envelope = self._envelope(answer, "chat.completion.chunk")

        def chunk(delta: Json, finish_reason: str | None = None) -> Json:
            return {**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

        yield Event(chunk({"role": "assistant", "content": "" if answer.has_message else None}))
        for piece in pieces(answer.text):
            yield Event(chunk({"content": piece}), is_text=True)
        for index, call in enumerate(self._calls(answer)):
            opening = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
            yield Event(chunk({"tool_calls": [opening]}))
            for piece in pieces(call["function"]["arguments"]):
                yield Event(chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]}))
        yield Event(chunk({}, _finish_reason(answer)))
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield Event({**envelope, "choices": [], "usage": _usage(answer)}, is_trailer=True)
        yield Event("[DONE]", is_trailer=True)

    def _envelope(self, answer: Answer, kind: str) -> Json:
        return {"id": f"chatcmpl-{answer.nonce}", "object": kind, "created": answer.created, "model": self.model}

    def _calls(self, answer: Answer) -> list[Json]:
        calls: list[Json] = [
            {"id": f"call_{answer.nonce}_{place}", "type": "function", "function": {"name": name, "arguments": args}}
            for place, (name, args) in enumerate(answer.calls)
        ]
        if calls and self._signs_calls:
            calls[0]["extra_content"] = {"google": {"thought_signature": sign(answer.nonce)}}
        return calls


def _finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.calls else "stop"


def _content(content: str | list[Json]) -> tuple[list[str], list[str]]:
    if isinstance(content, str):
        return [content], []
    texts, media = [], []
    for part in content:
        match part["type"]:
            case "text":
                texts.append(part["text"])
            case "image_url":
                media.append(media_type(part["image_url"]["url"]))
            case "file":
                media.append(media_type(*map(part["file"].get, ("file_data", "filename", "file_id"))))
            case "input_audio":
                media.append(f"audio/{part['input_audio']['format']}")
    return texts, media


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": INPUT_TOKENS,
        "prompt_tokens_details": {"cached_tokens": answer.reply.cached_tokens},
        "completion_tokens": OUTPUT_TOKENS,
        "completion_tokens_details": {"reasoning_tokens": answer.reply.reasoning_tokens},
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
