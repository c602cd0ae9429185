"""Gemini's generateContent and streamGenerateContent."""

import re
from collections.abc import Iterator
from typing import Any

from ._signatures import check_thought_signature, sign, verify
from ._transcript import media_type, parse_object, result_text
from ._types import Failure, Json
from ._wire import INPUT_TOKENS, OUTPUT_TOKENS, Answer, Event, Wire, pieces

_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
# A function response must be an object, so SDKs wrap any other value under one of these keys.


class Gemini(Wire):
    name = "gemini"

    def __init__(self, body: Json, *, model: str, streamed: bool) -> None:
        super().__init__(body)
        self.model = model
        self.streamed = streamed

    def read(self) -> None:
        self.transcript.system(_texts((_field(self.body, "systemInstruction") or {}).get("parts", [])))
        for tool in self.body.get("tools") or ():
            for function in _field(tool, "functionDeclarations") or ():
                schema = _field(function, "parametersJsonSchema") or function.get("parameters") or {}
                self.transcript.tool(function["name"], schema)
        for content in self.body["contents"]:
            read = self._read_model if content.get("role") == "model" else self._read_user
            read(content.get("parts") or [])

    def _read_user(self, parts: list[Json]) -> None:
        for part in parts:
            if response := _field(part, "functionResponse"):
                text = result_text(response.get("response") or {})
                self.transcript.result(response["name"], [text], _media(response.get("parts") or []))
        self.transcript.user(_texts(parts), _media(parts))

    def _read_model(self, parts: list[Json]) -> None:
        self.transcript.assistant(_texts(parts))
        for part in parts:
            signature = _field(part, "thoughtSignature")
            if call := _field(part, "functionCall"):
                first = self.transcript.call(call["name"], call["name"], call.get("args") or {})
                check_thought_signature(self.transcript, call["name"], signature, first=first)
            elif signature and verify(signature) is None:
                self.transcript.refuse("A part has a corrupted thought_signature.")

    def whole(self, answer: Answer) -> Json:
        parts: list[Json] = [{"text": answer.text}] if answer.has_message else []
        parts += _calls(answer)
        if not answer.calls:
            parts[0]["thoughtSignature"] = sign(answer.nonce)
        return self._response(answer, [*self._thoughts(answer), *parts], last=True)

    def events(self, answer: Answer) -> Iterator[Event]:
        for thought in self._thoughts(answer):
            yield Event(self._response(answer, [thought]))
        for piece in pieces(answer.text):
            yield Event(self._response(answer, [{"text": piece}]), is_text=True)
        ending = _calls(answer) or [{"text": "", "thoughtSignature": sign(answer.nonce)}]
        yield Event(self._response(answer, ending, last=True))

    def error(self, failure: Failure) -> Json:
        status = _STATUSES.get(failure.status, "UNKNOWN")
        return {"error": {"code": failure.status, "message": failure.message, "status": status}}

    def _thoughts(self, answer: Answer) -> list[Json]:
        thinking = _field(_field(self.body, "generationConfig") or {}, "thinkingConfig") or {}
        return [{"text": answer.reasoning, "thought": True}] if _field(thinking, "includeThoughts") else []

    def _response(self, answer: Answer, parts: list[Json], *, last: bool = False) -> Json:
        candidate: Json = {"index": 0, "content": {"role": "model", "parts": parts}}
        response: Json = {"responseId": answer.nonce, "modelVersion": self.model, "candidates": [candidate]}
        if last:
            candidate["finishReason"] = "STOP"
            response["usageMetadata"] = _usage(answer)
        return response


def _field(message: Json, name: str) -> Any:
    """Protobuf JSON allows a field's name in camel or snake case, and clients mix the two."""
    return message.get(name) or message.get(re.sub("([A-Z])", r"_\1", name).lower())


def _calls(answer: Answer) -> list[Json]:
    parts: list[Json] = [{"functionCall": {"name": name, "args": parse_object(args)}} for name, args in answer.calls]
    if parts:
        parts[0]["thoughtSignature"] = sign(answer.nonce)
    return parts


def _texts(parts: list[Json]) -> list[str]:
    return [part["text"] for part in parts if part.get("text") and not part.get("thought")]


def _media(parts: list[Json]) -> list[str]:
    blobs = filter(None, (_field(part, "inlineData") or _field(part, "fileData") for part in parts))
    return [_field(blob, "mimeType") or media_type(_field(blob, "fileUri")) for blob in blobs]


def _usage(answer: Answer) -> Json:
    """Gemini leaves thoughts out of the candidates' count, and omits a count that is 0."""
    counts = {
        "promptTokenCount": INPUT_TOKENS,
        "cachedContentTokenCount": answer.reply.cached_tokens,
        "candidatesTokenCount": OUTPUT_TOKENS - answer.reply.reasoning_tokens,
        "thoughtsTokenCount": answer.reply.reasoning_tokens,
        "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    return {name: count for name, count in counts.items() if count}
