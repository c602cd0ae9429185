"""Emits spans that follow OpenTelemetry's GenAI conventions."""

import os
from typing import Any

from opentelemetry import trace

from .._codec import dumps, jsonable
from .._events import AgentEvent, Listener

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_PROVIDERS = {"gpt": "openai", "claude": "anthropic", "gemini": "gcp.gemini"}


def listener() -> Listener | None:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return _Spans()


class _Spans:
    def __init__(self) -> None:
        self._tracer = trace.get_tracer("flyteplugins.agents")
        self._captures_content = os.environ.get(_CAPTURE_VARIABLE, "").lower() in (
            "true",
            "span_only",
            "span_and_event",
        )
        self._open: dict[tuple[str, str], trace.Span] = {}

    def __call__(self, event: AgentEvent) -> None:
        data = event.data
        match event.type:
            case "agent_start":
                self._start(
                    event, "invoke_agent", event.agent, tuple(data["parent"] or ()), {"agent.name": event.agent}
                )
            case "turn_start":
                provider = _PROVIDERS.get(data["model"].rpartition("/")[2].partition("-")[0], "unknown")
                attributes = {"request.model": data["model"], "provider.name": provider}
                self._start(event, "chat", data["model"], (event.run_id, ""), attributes)
            case "tool_start":
                attributes = {
                    "tool.name": data["tool"],
                    "tool.call.id": event.path,
                    **self._content_attribute("tool.call.arguments", data["args"]),
                }
                self._start(
                    event, "execute_tool", data["tool"], (event.run_id, event.path.rpartition("/")[0]), attributes
                )
            case "turn_end":
                message = {"role": "assistant", "parts": [{"type": "text", "content": data["text"]}]}
                attributes = self._content_attribute(
                    "output.messages", [message | {"finish_reason": "tool_call" if data["calls"] else "stop"}]
                )
                if not event.replayed:  # Otherwise a dashboard would count these tokens once per attempt.
                    tokens = data["tokens"]
                    attributes |= {
                        "usage.input_tokens": tokens.input_tokens,
                        "usage.output_tokens": tokens.output_tokens,
                        "usage.cache_read.input_tokens": tokens.cached_tokens,
                        "usage.cache_creation.input_tokens": tokens.cache_write_tokens,
                        "usage.reasoning.output_tokens": tokens.reasoning_tokens,
                    }
                self._end((event.run_id, event.path), attributes)
            case "tool_end":
                self._end((event.run_id, event.path), self._content_attribute("tool.call.result", data["result"]))
            case "tool_error":
                self._end(
                    (event.run_id, event.path), self._content_attribute("tool.call.result", data["error"]), "tool_error"
                )
            case "agent_end":
                error = type(data["error"]).__name__ if "error" in data else None
                for key in reversed([key for key in list(self._open) if key[0] == event.run_id]):
                    self._end(key, {}, error or ("unfinished" if key[1] else None))

    def _content_attribute(self, name: str, content: object) -> dict[str, Any]:
        return {name: dumps(jsonable(content))} if self._captures_content else {}

    def _start(
        self, event: AgentEvent, operation: str, subject: str, parent_key: Any, attributes: dict[str, Any]
    ) -> None:
        self._end((event.run_id, event.path), {}, "unfinished")  # Close the earlier span if this turn is being retried.
        parent = self._open.get(parent_key) or self._open.get((event.run_id, ""))
        own_attributes = {
            "run_id": event.run_id,
            "path": event.path,
            "attempt": event.attempt,
            "replayed": event.replayed,
        }
        self._open[event.run_id, event.path] = self._tracer.start_span(
            f"{operation} {subject}",
            context=trace.set_span_in_context(parent) if parent else None,
            kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            attributes=_prefixed("gen_ai", {"operation.name": operation, **attributes})
            | _prefixed("flyte.agents", own_attributes),
        )

    def _end(self, key: tuple[str, str], attributes: dict[str, Any], error: str | None = None) -> None:
        if span := self._open.pop(key, None):
            span.set_attributes(_prefixed("gen_ai", attributes) | ({"error.type": error} if error else {}))
            if error:
                span.set_status(trace.StatusCode.ERROR)
            span.end()


def _prefixed(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in values.items()}
