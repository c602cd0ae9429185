"""Record what the user's hooks decide, so that each decision stands in a replay.

A hook that has decided is not called again for the same event. One that only observed is called again, but it cannot
change a course that the run has already taken. The CLI fires no hook after a finished call, because we deny it that
call, so we act for those hooks.
"""

import asyncio
import collections
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import claude_agent_sdk as sdk

from flyteplugins.agents.core.adapter import Json

from . import _hook_output
from ._calls import Step
from ._dispatch import Dispatcher
from ._history import digest
from ._model import Conversation
from ._prompts import Prompts
from ._session import Session

logger = logging.getLogger("flyteplugins.agents")

_AFTER_CALL = ("PostToolUse", "PostToolUseFailure")
_STOPS = ("Stop", "SubagentStop")
# We have a hook of our own for these events. It replays the decisions of hooks that are gone or that we cannot wrap.
_OWN_EVENTS = ("UserPromptSubmit", "PreToolUse", *_AFTER_CALL, "PostToolBatch", *_STOPS)
_CATCH_UP_EVENTS = ("PreToolUse", "PostToolBatch")
# After these events the CLI looks for prompts that have come while it worked.
_TAKING_PROMPTS = ("PostToolBatch", "Stop")
_RECORDED_EVENTS = (*_OWN_EVENTS, "SubagentStart", "PreCompact")
# Our hook waits for a person when a call has an open approval request. This is about the CLI's longest timer.
_OWN_TIMEOUT = 2_000_000
_DEFAULT_TIMEOUT = 600


@dataclass(frozen=True)
class _Hook:
    """One of the user's callbacks. Its `key` is the same in every attempt."""

    key: str
    callback: Callable[..., Awaitable[Json]]
    matcher: sdk.HookMatcher


class Hooks:
    """The hooks that one CLI gets: the user's, wrapped, and our own."""

    def __init__(
        self,
        session: Session,
        dispatcher: Dispatcher,
        given: dict[Any, list[sdk.HookMatcher]] | None,
        session_id: str,
        prompts: Prompts | None,
    ) -> None:
        self._session = session
        self._dispatcher = dispatcher
        self._session_id = session_id
        self._prompts = prompts
        self._hooks = collections.defaultdict[str, dict[str, _Hook]](dict)
        self._unobserved: list[tuple[Conversation, Step, Json]] = []
        self._observing = collections.defaultdict[Conversation, asyncio.Lock](asyncio.Lock)
        self.matchers = {event: [self._wrap(event, one) for one in listed] for event, listed in (given or {}).items()}
        for event in _OWN_EVENTS:
            # A hook that fails, as it does once this process is dead, would otherwise let the call through.
            own = sdk.HookMatcher(hooks=[self._own], timeout=_OWN_TIMEOUT)
            self.matchers.setdefault(event, []).append(
                replace(own, on_failure="block") if event == "PreToolUse" else own
            )

    def _wrap(self, event: str, matcher: sdk.HookMatcher) -> sdk.HookMatcher:
        if event not in _RECORDED_EVENTS:
            return matcher

        def wrap(callback: Callable[..., Awaitable[Json]]) -> Any:
            name = f"{matcher.matcher or ''}:{getattr(callback, '__qualname__', type(callback).__qualname__)}"
            key = f"{name}:{sum(other.rpartition(':')[0] == name for other in self._hooks[event]) + 1}"
            hook = self._hooks[event][key] = _Hook(key, callback, matcher)
            return lambda event, call_id, context: self._users(hook, event, call_id, context)

        return replace(matcher, hooks=list(map(wrap, matcher.hooks)))

    async def _users(self, hook: _Hook, event: Json, call_id: str | None, context: sdk.HookContext) -> Json:
        """Answer for one of the user's hooks."""
        step = self._session.find(call_id or "") if event["hook_event_name"] == "PreToolUse" else None
        answered = asyncio.get_running_loop().create_future()
        if step:
            step.deciding.append(answered)
        try:
            return await self._replayable(hook, event | {"session_id": self._session_id}, call_id, context)
        finally:
            answered.set_result(None)

    async def _replayable(self, hook: _Hook, event: Json, call_id: str | None, context: sdk.HookContext) -> Json:
        kind, (conversation, step) = event["hook_event_name"], await self._session.locate(event)
        if conversation is None:
            return await hook.callback(event, call_id, context)
        if not (step and step.stand_in):
            output = await self._answer(hook, conversation, step, event, call_id, context)
            if step and kind in _AFTER_CALL:
                step.notices += _hook_output.feedback(kind, step.call.name, output)
            return output
        if kind != "PreToolUse":
            return {}
        event = event | {"tool_input": step.call.args}
        output = await self._answer(hook, conversation, step, event, call_id, context)
        # The hook's other decisions, such as a changed input, were about the command that has already run.
        conversation.stopping |= _hook_output.stops(output)
        text = _hook_output.specific(output).get("additionalContext")
        return _hook_output.before_call(additionalContext=text) if text else {}

    async def _answer(
        self,
        hook: _Hook,
        conversation: Conversation,
        step: Step | None,
        event: Json,
        call_id: str | None,
        context: sdk.HookContext,
    ) -> Json:
        """Return the hook's recorded decision, or else call it and record what it says."""
        kind = event["hook_event_name"]
        async with self._session.ending_on_error():
            await self._tell_observers(conversation, step)
            answers = await _answers(conversation, step, kind, event)
            # A hook that has no answer here, where one that is gone has, was probably renamed.
            settled = hook.key in answers or bool(answers.keys() - self._hooks[kind].keys())
            settled = settled or conversation.went_on() or bool(await conversation.end())
        answer = answers.get(hook.key, {})
        if "error" in answer:
            raise RuntimeError(answer["error"])
        if "output" in answer:
            return answer["output"]

        async def record(answer: Json) -> None:
            async with self._session.ending_on_error():
                await conversation.notes.add(_note_name(conversation, step, kind, event), {"hook": hook.key, **answer})

        # Nothing has come of a call that is yet to run, so a hook may still prevent it.
        may_prevent = kind == "PreToolUse" and step is not None and not step.was_finished
        try:
            output = json.loads(json.dumps(dict(await hook.callback(event, call_id, context))))
        except Exception as error:
            if settled and not may_prevent:
                return {}
            await record({"error": str(error)} if hook.matcher.on_failure == "block" else {})
            raise
        if settled and not (may_prevent and _hook_output.restricts(output)):
            return {}
        # A deferred call fails the run, which must be able to go on once the hook is corrected.
        if _hook_output.specific(output).get("permissionDecision") != "defer":
            await record({"output": output} if _hook_output.decides(output) else {})
        if step and kind in _AFTER_CALL:
            step.after_hooks.add(event, output)
        return output

    async def _own(self, event: Json, call_id: str | None, _: sdk.HookContext) -> Json:
        """Open and close the steps of calls, and replay the decisions that none of the user's hooks will give."""
        kind, (conversation, step) = event["hook_event_name"], await self._session.locate(event)
        async with self._session.ending_on_error():
            if kind in _AFTER_CALL and step and not event.get("is_interrupt"):
                self._dispatcher.after_call(step, event)
            if conversation is None:
                return await self._dispatcher.before_call(event) if kind == "PreToolUse" else {}
            texts = await self._catch_up(conversation, step, event) if kind in _CATCH_UP_EVENTS else []
            await self._tell_observers(conversation, step)
            if kind == "PreToolUse" and step and step.deciding and self._dispatcher.needs_admission(event):
                await asyncio.wait(step.deciding)  # Nobody is asked about a call that a hook denies or changes.
            answers = await _answers(conversation, step, kind, event)
            outputs = [answer.get("output", {}) for key, answer in answers.items() if key not in self._hooks[kind]]
            if kind == "PreToolUse":
                decided = _hook_output.merge(one.get("output", {}) for one in answers.values())
                args = _hook_output.specific(decided).get("updatedInput", event["tool_input"])
                is_denied = _hook_output.denies(decided)
                outputs.append(await self._dispatcher.before_call(event | {"tool_input": args}, is_denied=is_denied))
                if step and step.skipped:
                    texts += await self._after_skipped_call(conversation, step, event)
            elif kind in _STOPS and not any("output" in answer for answer in answers.values()):
                outputs += [{"decision": "block", "reason": reason} for reason in await conversation.stop_feedback()]
            if texts:
                outputs.append(_hook_output.context(kind, conversation.placeholder_for(texts)))
            if step is None and await conversation.stops_at(kind):
                outputs.append({"continue_": False})
            if self._prompts and conversation is self._session.main and kind in _TAKING_PROMPTS:
                await self._prompts.release(kind)
        return _hook_output.merge(outputs)

    async def _catch_up(self, conversation: Conversation, current: Step | None, event: Json) -> list[str]:
        """Act for the hooks of the finished calls for which the CLI fired none. Returns what they told the model."""
        texts, common = list[str](), {name: value for name, value in event.items() if not name.startswith("tool_")}
        for step in conversation.rejected_before(current):
            step.skip(await step.replay())
            await self._dispatcher.restore_grants(conversation, step)
            call = {"tool_name": step.call.name, "tool_input": step.call.args, "tool_use_id": step.call.id}
            self._unobserved.append((conversation, step, common | call | {"hook_event_name": "PreToolUse"}))
            for answer in (await _answers(conversation, step, "PreToolUse")).values():
                texts += _hook_output.feedback("PreToolUse", step.call.name, answer.get("output", {}))
            texts += await self._after_skipped_call(conversation, step, common | call)
        return texts

    async def _after_skipped_call(self, conversation: Conversation, step: Step, event: Json) -> list[str]:
        """Repeat the effects of the hooks that ran after a finished call, and return what they told the model.

        The call's result already has their changes.
        """
        recorded, texts = step.after_hooks, list[str]()
        for kind in _AFTER_CALL:
            answers = await _answers(conversation, step, kind)
            outputs = [answer.get("output", {}) for answer in answers.values()]
            for output in (*outputs, *recorded.from_commands.get(kind, ())):
                texts += _hook_output.feedback(kind, event["tool_name"], output)
                conversation.stopping |= _hook_output.stops(output)
        step.notices += texts
        if recorded.event:
            self._unobserved.append((conversation, step, event | recorded.event))
        return texts

    async def _tell_observers(self, conversation: Conversation, current: Step | None) -> None:
        """Call the observing hooks of the calls that were skipped before `current`, as the CLI would have by now."""
        async with self._observing[conversation]:
            for entry in [one for one in self._unobserved if one[0] is conversation and one[1] is not current]:
                self._unobserved.remove(entry)
                _, step, event = entry
                kind = event["hook_event_name"]
                for key, answer in (await _answers(conversation, step, kind)).items():
                    if (hook := self._hooks[kind].get(key)) and answer.keys() == {"hook"}:
                        await _observe(hook, event | {"session_id": self._session_id})


async def _observe(hook: _Hook, event: Json) -> None:
    try:
        async with asyncio.timeout(hook.matcher.timeout or _DEFAULT_TIMEOUT):
            await hook.callback(event, event["tool_use_id"], {"signal": None})
    except Exception:  # The CLI also goes on when such a hook fails
        logger.warning("A %s hook failed on a replayed call.", event["hook_event_name"], exc_info=True)


async def _answers(conversation: Conversation, step: Step | None, kind: str, event: Json = None) -> dict[str, Json]:
    """Return the recorded answers to an event, by the key of their hook."""
    return {note["hook"]: note for note in await conversation.notes.read(_note_name(conversation, step, kind, event))}


def _note_name(conversation: Conversation, step: Step | None, kind: str, event: Json) -> str:
    name = f"hook-{step.key if step else conversation.position}-{kind}"
    if kind == "UserPromptSubmit" and conversation.responses:  # Several prompts may follow one turn.
        return f"{name}-{conversation.responses.number}-{digest(event['prompt'])}"
    return name
