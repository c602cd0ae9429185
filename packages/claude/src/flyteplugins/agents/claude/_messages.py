"""Read the CLI's messages, and give the program those that it would have got without a replay."""

import asyncio
import json
import logging
from collections.abc import Callable

import claude_agent_sdk as sdk

from flyteplugins.agents.core.adapter import Json, unrecordable

from . import _builtin, _codec, _sdk
from ._calls import Step
from ._prompts import Prompts
from ._session import Session
from ._stored_session import StoredSession

logger = logging.getLogger("flyteplugins.agents")

Emit = Callable[[sdk.Message], None]

_HOOK_MESSAGES = ("hook_started", "hook_progress", "hook_response")
# The CLI reports these hooks even without `include_hook_events`.
_ALWAYS_REPORTED = ("SessionStart", "Setup")
# What a message or a transcript's entry has beside a result that was denied.
_OF_A_DENIAL = ("tool_use_result", "tool_result_meta", "toolUseResult", "toolDenialKind", "permissionDecision")


class Messages:
    """The output of one CLI. `result` is that of its latest response.

    Args:
        session: Is told of each message.
        stored: The SDK's session.
        options: The user's options.
        emit: Gets the program's messages. Without it, nothing is recorded that only a program would see.
        prompts: Those of a run that takes more than one.
    """

    def __init__(
        self,
        session: Session,
        stored: StoredSession,
        options: sdk.ClaudeAgentOptions,
        emit: Emit | None,
        prompts: Prompts | None,
    ) -> None:
        self.result: sdk.ResultMessage | None = None
        self._session = session
        self._stored = stored
        self._options = options
        self._emit = emit
        self._prompts = prompts
        self._calls_of_tasks: dict[str, str] = {}

    async def handle(self, frame: Json) -> None:
        """Take the next line of the CLI's output."""
        if frame["type"] == "transcript_mirror":
            self._stored.add(frame)
            if self._options.session_store_flush == "eager":
                await self._stored.save_to_store(self._repaired, self._can_repair)
            return
        if frame["type"] == "conversation_reset":
            raise unrecordable("A conversation that was reset", "Start another client for another conversation.")
        if frame.get("subtype") == "session_state_changed" and self._prompts:
            self._prompts.follow(frame)
        if frame.get("sdk_host_only") or (message := _sdk.parse_message(self._stored.as_stored(frame))) is None:
            return
        if isinstance(message, sdk.ResultMessage):
            await self._end_response(message, frame)
            return
        self._session.on_message(message)
        await self._observe(frame)
        for shown in await self._as_first_shown(frame) if self._emit else ():
            self._show(self._stored.as_stored(shown))

    async def save_session(self) -> None:
        await self._stored.save(self._repaired)

    async def save_unfinished(self) -> None:
        """Give the session what it lacks of a response that was cut short, since the program may go on from it."""
        try:
            await self._stored.save(self._repaired, self._can_repair)
        except Exception:  # The attempt has an error of its own to raise.
            logger.warning("Could not add an unfinished response to the session %s.", self._stored.id, exc_info=True)

    async def _observe(self, frame: Json) -> None:
        responses = self._session.main.responses
        if frame["type"] == "assistant" and responses and not frame.get("parent_tool_use_id"):
            responses.note_answer(frame["message"])
        elif frame.get("subtype") == "init":
            if not self.result:
                _builtin.check_offered(self._session.builtins, frame, self._options)
            if self._prompts:
                self._prompts.follow(frame)
        elif frame.get("subtype") == "task_started":
            self._calls_of_tasks[frame["task_id"]] = frame.get("tool_use_id", "")
        elif frame.get("subtype") == "task_notification":
            await self._stored.save_sub_agents(self._repaired)

    async def _end_response(self, result: sdk.ResultMessage, frame: Json) -> None:
        cost = self._session.skipped_cost
        was_incomplete, self.result = cost.is_incomplete, await self._session.end_response(result)
        if cost.is_incomplete and not was_incomplete and (self._emit or self._options.max_budget_usd):
            logger.warning(
                "This response was resumed part way, so total_cost_usd and max_budget_usd leave out the sub-agents "
                "that had finished. The run's usage and budget= count them."
            )
        await self.save_session()
        if self._prompts:
            self._prompts.follow(frame)
        if self._emit:
            self._emit(self.result)

    async def _as_first_shown(self, frame: Json) -> list[Json]:
        """Return the messages that the program got in place of this one, in the attempt that did the work."""
        if frame.get("subtype") in _HOOK_MESSAGES:
            return [frame] if self._options.include_hook_events or frame.get("hook_event") in _ALWAYS_REPORTED else []
        if frame["type"] == "stream_event":
            return [self._with_first_arguments(frame)]
        if frame["type"] == "assistant":
            end = frame.get("error") and await self._session.main.end()
            if end and end["result"].get("is_error"):  # We have made the request fail again, in our own words.
                return [_with_content(frame, [{"type": "text", "text": end["result"]["result"]}])]
            return [self._repaired(frame)]
        if not (step := self._step_of(frame)):
            return [frame]
        if not step.was_finished and "tool_use_result" in frame and not step.after_hooks.replaced_result:
            step.shown["result"] = frame["tool_use_result"]
        if step.was_finished and not step.task:  # The CLI has found it invalid, or has been interrupted.
            await step.replay()
        elif step.task and step.amend and step.has_ended:
            await asyncio.wait([step.task])
        return [*(step.recorded("shown", {}).get("messages", ()) if step.skipped else ()), self._repaired(frame)]

    def _show(self, frame: Json) -> None:
        """Give the program a message. One from a sub-agent is kept with its call, which a replay may skip."""
        assert self._emit is not None
        caller = frame.get("parent_tool_use_id") or self._calls_of_tasks.get(frame.get("task_id", ""))
        for step in self._session.with_callers(caller) if frame["type"] != "stream_event" else ():
            step.shown.setdefault("messages", []).append(frame)
        if message := _sdk.parse_message(frame | {"session_id": self._stored.id}):
            self._emit(message)

    def _step_of(self, item: Json) -> Step | None:
        """Return the call whose result is in a message or a transcript's entry."""
        content = _codec.blocks(item["message"]) if item["type"] == "user" else ()
        return next((self._session.find(block["tool_use_id"]) for block in content if "tool_use_id" in block), None)

    def _with_first_arguments(self, frame: Json) -> Json:
        delta = frame["event"].get("delta", {})
        if (args := self._session.main.input_before(delta.get("partial_json", ""))) is None:
            return frame
        return frame | {"event": frame["event"] | {"delta": delta | {"partial_json": json.dumps(args)}}}

    def _can_repair(self, entry: Json) -> bool:
        """Whether we have the outcome yet that may have to take the place of a transcript's entry."""
        step = self._step_of(entry)
        return not (step and (step.was_finished or step.amend)) or step.has_outcome

    def _repaired(self, item: Json) -> Json:
        """Undo in a message or a transcript's entry what we told the CLI only in order to replay a finished call."""
        if item["type"] == "attachment":
            return self._session.with_notices(item)
        if item["type"] == "assistant":
            return _with_content(item, [self._with_own_input(block) for block in item["message"]["content"]])
        if not ((step := self._step_of(item)) and (result := step.restored)):
            return item
        content = _codec.blocks(item["message"])
        own = {name: value for name, value in result.items() if name != "refused"}
        item = _with_content(item, [own if block.get("tool_use_id") == step.call.id else block for block in content])
        if step.amend:
            return item
        name, shown = "toolUseResult" if "parentUuid" in item else "tool_use_result", step.recorded("shown", {})
        details = {name: shown["result"]} if "result" in shown else {}
        return {field: value for field, value in item.items() if field not in _OF_A_DENIAL} | details

    def _with_own_input(self, block: Json) -> Json:
        step = self._session.find(block["id"]) if block["type"] == "tool_use" else None
        return block | {"input": step.call.args} if step and step.stand_in else block


def _with_content(item: Json, content: list[Json]) -> Json:
    return item | {"message": item["message"] | {"content": content}}
