"""Record each run of a user's own `BaseAgent` as a step, so that one that has finished is replayed from its events."""

import asyncio
import contextlib
import functools
import logging
import re
from collections.abc import AsyncGenerator, Iterator
from typing import Any, TypeVar

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent
from google.adk.events import Event

from flyteplugins.agents.core.adapter import Json, Outcome

from . import _artifacts, _codec, _parallel, _sdk, _transcript
from ._handover import Give, Handover
from ._scope import current_scope
from ._steps import NotRecordedError, run_step
from ._transcript import Transcript

AgentT = TypeVar("AgentT", bound=BaseAgent)

logger = logging.getLogger("flyteplugins.agents")

_NOT_AGENTS_OWN = {*BaseAgent.model_fields, "_run_async_impl"}
_CREDENTIAL = re.compile(r"(token|secret|password|api_?key|credentials?)$", re.IGNORECASE)


def with_recorded_custom_agents(agent: AgentT) -> AgentT:
    """Return an agent or, if it holds a custom one, a copy of it and of the agents in it. No hook can replay one."""
    return _copy(agent, {}) if any(map(is_custom, _agents_in(agent, set()))) else agent


def is_custom(agent: BaseAgent) -> bool:
    """Our own transform records its steps itself."""
    module = _sdk.own_implementation(agent).__module__
    return not isinstance(agent, LlmAgent) and not module.startswith(("google.adk.", f"{__package__}."))


def _attributes(agent: BaseAgent) -> dict[str, Any]:
    return {**vars(agent), **(agent.__pydantic_extra__ or {}), **(agent.__pydantic_private__ or {})}


def _set(agent: BaseAgent, name: str, value: object) -> None:
    homes = (agent.__pydantic_private__ or {}, agent.__pydantic_extra__ or {})
    if name in agent.__private_attributes__ and agent.__pydantic_private__ is not None:
        agent.__pydantic_private__[name] = value
    else:
        next((home for home in homes if name in home), vars(agent))[name] = value


def _members(value: object) -> list[BaseAgent]:
    """The agents in an attribute, which may be one, or a list or dict of them."""
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return [item for item in items if isinstance(item, BaseAgent)]  # type: ignore[attr-defined]


def _agents_in(agent: BaseAgent, seen: set[int]) -> Iterator[BaseAgent]:
    if id(agent) not in seen:
        seen.add(id(agent))
        yield agent
        for name, value in _attributes(agent).items():
            for member in _members(value) if name != "parent_agent" else ():
                yield from _agents_in(member, seen)


def _copy(value: Any, copies: dict[int, BaseAgent]) -> Any:
    if not isinstance(value, BaseAgent):
        if not _members(value):
            return value
        if isinstance(value, dict):
            return {key: _copy(item, copies) for key, item in value.items()}
        return type(value)(_copy(item, copies) for item in value)
    if id(value) not in copies:
        copies[id(value)] = copied = value.model_copy()
        for name, part in _attributes(value).items():
            if name != "parent_agent":
                _set(copied, name, _copy(part, copies))
        for original, child in zip(value.sub_agents, copied.sub_agents, strict=True):
            child.parent_agent = copied if original.parent_agent is value else original.parent_agent
        if is_custom(value):
            _sdk.replace_implementation(copied, functools.partial(_run_recorded, value, copied))
    return copies[id(value)]


async def _run_recorded(
    original: BaseAgent, copied: BaseAgent, invocation: InvocationContext
) -> AsyncGenerator[Event, None]:
    running = _CustomRun(original, copied, invocation)
    async with contextlib.aclosing(Handover(running.run, running.is_last).events()) as events:
        async for event in events:
            if event.actions.escalate:
                await _parallel.before_escalation(invocation, current_scope())
            yield event


class _CustomRun:
    def __init__(self, original: BaseAgent, copied: BaseAgent, invocation: InvocationContext) -> None:
        self._original, self._agent, self._invocation = original, copied, invocation
        outer = current_scope()
        self._scope = outer.within(outer.turns_of(copied.name, invocation.branch).new_branch_names("run"))

    def is_last(self, event: Event) -> bool:
        """A parent may close the agent at such an event, and the run then goes on without the rest."""
        return bool(event.actions.escalate or event.actions.transfer_to_agent or self._scope.shared.is_over)

    async def run(self, give: Give) -> None:
        outcome = await run_step(self._scope, self._agent.name, functools.partial(self._execute, give))
        if outcome and outcome.replayed:
            await self._restore(outcome.extra, give)

    async def _execute(self, give: Give) -> Outcome:
        agent, invocation, shared = self._agent, self._invocation, self._scope.shared
        transcript = Transcript(invocation.session, shared, watch_state=True)
        before = {name: (value, _contents(value)) for name, value in self._own_attributes()}
        try:
            with self._scope.entered(), transcript.collecting(), _artifacts.saved_from(_artifacts.IN_STEP):
                async with contextlib.aclosing(_sdk.own_implementation(agent)(agent, invocation)) as events:
                    async for event in events:
                        transcript.add(event)
                        if not await give(event):
                            break
            self._scope.check_not_cut_short()
        except asyncio.CancelledError:
            if not shared.is_over:
                raise
        finally:
            changed = self._keep_changes(before)
        attributes = {name: transcript.value(f"its attribute {name!r}", value) for name, value in changed.items()}
        record = transcript.capture() | {"attributes": attributes, "ends_invocation": invocation.end_invocation}
        if transcript.problem:
            message = "The agent %r made %s, which cannot be stored. A resume runs the agent's own code again."
            logger.warning(message, agent.name, transcript.problem)
        if transcript.problem or transcript.asks_for_sign_in:
            raise NotRecordedError
        return Outcome(value=None, extra=record)

    def _own_attributes(self) -> list[tuple[str, object]]:
        attributes = _attributes(self._agent).items()
        return [(name, value) for name, value in attributes if name not in _NOT_AGENTS_OWN and not _members(value)]

    def _keep_changes(self, before: dict[str, tuple[object, Json]]) -> dict[str, object]:
        """Give the user's agent what its code has set on the copy. Return the changes, without credentials."""
        changed = {}
        for name, value in self._own_attributes():
            if name not in before or before[name][0] is not value:
                _set(self._original, name, value)
            if (name not in before or before[name][1] != _contents(value)) and not _CREDENTIAL.search(name):
                changed[name] = value
        return changed

    async def _restore(self, record: Json, give: Give) -> None:
        invocation, wants_more = self._invocation, True

        async def on_event(event: Event) -> None:
            nonlocal wants_more
            if event.actions.end_of_agent:
                invocation.set_agent_state(event.author, end_of_agent=True)
            wants_more = wants_more and await give(event)

        await _transcript.replay(record, invocation, on_event)
        invocation.end_invocation = record["ends_invocation"]
        for name, stored in record["attributes"].items():
            _set(self._agent, name, value := _codec.untagged(stored))
            _set(self._original, name, value)


def _contents(value: object) -> Json:
    return Outcome.unrecorded(value).value
