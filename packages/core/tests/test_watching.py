"""The task report, the terminal and OpenTelemetry, while a run goes on."""

import asyncio
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import flyte
import pytest
from flyte.ai.agents import LLMMessage
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from flyteplugins.agents.core import AgentError, ReportTimeline, ToolError


def echo(text: str) -> str:
    return text


async def test_report_is_updated_during_the_run_and_written_on_failure(in_task, desk):
    async def watch(text: str) -> str:
        while not (report().exists() and "fa-running" in report().read_text()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        raise AgentError("The node went away.")

    def report():
        return Path(flyte.ctx().output_path, "report.html")

    async def body():
        ReportTimeline().heading("The user's own row")
        with pytest.raises(AgentError):
            await desk(echo, watch).run.aio("Go.")
        await desk(name="second").run.aio("Go.")
        return report().read_text()

    page = await in_task(body)
    assert [
        page.count(part) for part in ('<section class="fa">', "s own row", 'tag fa-failed"', 'tag fa-running"')
    ] == [2, 1, 1, 0]


async def test_steps_are_shown_only_at_a_terminal(desk, capsys, caplog, monkeypatch):
    caplog.set_level("WARNING", "flyteplugins.agents")  # At INFO, which another test may have set, the log has them.

    def fail(text: str) -> str:
        raise ToolError(text)

    await desk(fail).run.aio("[bold]\x1b]0;x\x07", run_id="r")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    await desk(fail).run.aio("[bold]\x1b]0;x\x07", run_id="r")
    printed = capsys.readouterr().err
    assert ("[bold]\\x1b]0;x\\x07" in printed, "\x07" in printed, printed.count("replayed")) == (True, False, 4)


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter


async def test_spans_nest_mark_replays_and_hold_no_content_by_default(spans, desk):
    async def ask(text: str) -> str:
        return (await desk(name="inner").run.aio(text)).summary

    await desk(ask).run.aio("swordfish", run_id="r")
    live = spans.get_finished_spans()
    names = {span.context.span_id: span.name for span in live}
    assert [(span.name, span.parent and names[span.parent.span_id]) for span in live] == [
        ("chat gpt-4.1", "invoke_agent desk"),
        ("chat gpt-4.1", "invoke_agent inner"),
        ("invoke_agent inner", "execute_tool ask"),
        ("execute_tool ask", "invoke_agent desk"),
        ("chat gpt-4.1", "invoke_agent desk"),
        ("invoke_agent desk", None),
    ]
    assert (live[0].attributes["gen_ai.usage.input_tokens"], live[0].attributes["gen_ai.provider.name"]) == (
        1000,
        "openai",
    )
    assert not any("swordfish" in span.to_json() or span.attributes["flyte.agents.replayed"] for span in live)

    spans.clear()
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "true"
    await desk(ask).run.aio("swordfish", run_id="r")
    turn, call, *_ = spans.get_finished_spans()
    assert (turn.attributes["flyte.agents.replayed"], "gen_ai.usage.input_tokens" in turn.attributes) == (True, False)
    assert call.attributes["gen_ai.tool.call.arguments"] == '{"text":"swordfish"}'


async def test_span_has_cache_writes_and_reasoning_tokens(spans, desk):
    async def call_llm(*_):
        usage = {"cache_creation_input_tokens": 30, "completion_tokens_details": SimpleNamespace(reasoning_tokens=4)}
        return LLMMessage(content="Done.", raw=SimpleNamespace(usage=SimpleNamespace(**usage)))

    await desk(call_llm=call_llm).run.aio("Go.", run_id="r")
    attributes = spans.get_finished_spans()[0].attributes
    assert attributes["gen_ai.usage.cache_creation.input_tokens"] == 30
    assert attributes["gen_ai.usage.reasoning.output_tokens"] == 4


async def test_failed_run_ends_its_open_spans(spans, desk):
    def lose(text: str) -> str:
        raise AgentError("The node went away.")

    with pytest.raises(AgentError):
        await desk(lose).run.aio("Go.", run_id="r")
    assert [span.attributes.get("error.type") for span in spans.get_finished_spans()] == [
        None,
        "AgentError",
        "AgentError",
    ]
