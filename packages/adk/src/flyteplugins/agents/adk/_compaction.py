"""Record each summary of a session's events as a step."""

import logging

from google.adk.agents import LlmAgent
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.base_events_summarizer import BaseEventsSummarizer
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.events import Event
from google.adk.models import BaseLlm
from google.adk.workflow import BaseNode

from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.adapter import Outcome

from . import _codec, _sdk
from ._model import RecordedModel
from ._scope import Scope, current_scope
from ._stale import StaleThinking
from ._steps import run_step

logger = logging.getLogger("flyteplugins.agents")


def recorded(config: EventsCompactionConfig | None, agent: BaseNode) -> EventsCompactionConfig | None:
    """Copy a configuration for one agent, whose model writes the summaries unless the user has named a summarizer."""
    if config is None:
        return None
    own = config.summarizer.own if isinstance(config.summarizer, _RecordedSummarizer) else config.summarizer
    if own is None and not isinstance(agent, LlmAgent):
        return config.model_copy()
    return config.model_copy(update={"summarizer": _RecordedSummarizer(own, agent)})


class _RecordedSummarizer(BaseEventsSummarizer):
    def __init__(self, own: BaseEventsSummarizer | None, agent: BaseNode) -> None:
        self.own = own
        self._agent = agent

    async def maybe_summarize_events(self, *, events: list[Event]) -> Event | None:
        outer = current_scope()
        scope = outer.within(outer.unique_names(f"compaction-of-{len(events)}"))
        times = [event.timestamp for event in events]

        async def execute() -> Outcome:
            try:
                with scope.entered():
                    event = await self._summarizer(scope).maybe_summarize_events(events=events)
            except AgentError:
                raise
            except Exception as error:  # ADK goes on without a summary, and so must every later attempt.
                logger.warning("Could not summarize the session's events, so they stay as they are.", exc_info=True)
                return Outcome(value=f"{type(error).__name__}: {error}", failed=True)
            summary = event and event.model_dump(mode="json", exclude_none=True, exclude={"id", "timestamp"})
            return Outcome(value=summary, extra={"times": times})

        outcome = await run_step(scope, "compaction", execute)
        if outcome is None or outcome.failed or outcome.value is None:
            return None
        event = _codec.load(Event, outcome.value)
        if compaction := event.actions.compaction:  # It names its events by their times, which may be new.
            now = dict(zip(outcome.extra["times"], times, strict=False))
            compaction.start_timestamp = now.get(compaction.start_timestamp, compaction.start_timestamp)
            compaction.end_timestamp = now.get(compaction.end_timestamp, compaction.end_timestamp)
        return event

    def _summarizer(self, scope: Scope) -> BaseEventsSummarizer:
        def wrap(model: BaseLlm) -> BaseLlm:
            turns = scope.turns_of("summarizer", None)
            return RecordedModel(model=model.model, inner=model, agent_turns=turns, stale=StaleThinking())

        if self.own is None:
            assert isinstance(self._agent, LlmAgent)
            return LlmEventSummarizer(llm=wrap(self._agent.canonical_model))
        return _sdk.with_model(self.own, wrap) if isinstance(self.own, LlmEventSummarizer) else self.own
