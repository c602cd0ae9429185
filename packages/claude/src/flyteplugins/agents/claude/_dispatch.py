"""Decide what becomes of each call that the CLI is about to make: it runs, is denied, or is answered by its record."""

import asyncio
import functools
from collections.abc import Collection
from typing import Any

import claude_agent_sdk as sdk

from flyteplugins.agents.core.adapter import Call, Json, Outcome, not_writing

from . import _cli, _hook_output, _permissions
from ._admission import Admission
from ._calls import Execute, Step
from ._errors import NoAnswerError
from ._grants import Grants
from ._model import Conversation
from ._session import Session
from ._shell import check_worktree

# How long a call keeps the run's folder after its tool has returned, for hooks such as a formatter.
_RESULT_WAIT = 0.5
_DENIED = "This call was denied."
_FINISHED = "This call finished in an earlier attempt of the run."


class Dispatcher:
    """Answers one CLI's questions about its calls. `core_tools` names the tools that core made and that we serve."""

    def __init__(self, session: Session, options: sdk.ClaudeAgentOptions, core_tools: Collection[str]) -> None:
        self._session = session
        self._options = options
        self._core_tools = core_tools
        self._grants = Grants(options, session.control)
        self._asks_user = not (options.can_use_tool and session.main.run.leaves_pauses_to_sdk)

    def needs_admission(self, event: Json) -> bool:
        """Whether the call in a `PreToolUse` event may have to wait for a person."""
        return event["tool_name"] in self._session.builtins or self._is_question(event)

    async def before_call(self, event: Json, *, is_denied: bool = False) -> Json:
        """Start the step of a call that the CLI is about to run, and return our `PreToolUse` hook's output.

        `is_denied` says that one of the user's hooks keeps the call from running.
        """
        if self._session.stopped.done():
            return _hook_output.deny("The run has stopped.")
        if event["tool_name"] == _cli.OUTPUT_TOOL or not (step := self._session.step_for(event["tool_use_id"])):
            return {}
        conversation, step.announced = self._session.conversation_of(step), True
        for earlier in conversation.steps:
            await earlier.wait_until_recorded()
        conversation.files.learn_from(conversation.steps)
        end = conversation.responses and await conversation.end()
        if conversation.responses and end and (step.key in end["cut"] or not step.was_finished):
            await conversation.responses.interrupt_at_call(end)
            return _hook_output.deny(_FINISHED)
        if conversation.shell and not step.was_finished and not event["tool_name"].startswith("mcp__"):
            conversation.shell.before_call(event, step.start_folder)
        if self._session.caller_of(conversation) and not event["tool_name"].startswith("mcp__"):
            await check_worktree(conversation.notes, event["cwd"], self._session.shell.root)
        own = None if is_denied else self._session.builtins.get(event["tool_name"])
        gates_itself = step.call.name in self._core_tools or own is not None
        verdict = await _permissions.earlier_verdict(
            self._options.can_use_tool, conversation, step, event, gates_itself=gates_itself
        )
        if verdict and _permissions.interrupts(verdict):
            if not conversation.responses:
                raise NoAnswerError(f"can_use_tool denied `{step.call.name}` and interrupted the run: {verdict.reason}")
            await conversation.responses.interrupt_at_call()
            return _hook_output.deny(_DENIED)
        if verdict and not verdict.approved and not step.was_finished:
            await step.deny(_permissions.denial(verdict, step.call.name))
            return _hook_output.deny(_DENIED)
        changed = ((verdict and verdict.extra) or {}).get("input")
        admission = Admission(
            step=step,
            event=event if changed is None else event | {"tool_input": changed},
            files=conversation.files,
            await_cli=lambda: self._await_cli_call(conversation, step),
            options=own,
            asks_user=self._is_question(event) and not (is_denied or verdict or "answers" in event["tool_input"]),
            has_approver=bool(self._options.can_use_tool) and event.get("permission_mode") != "dontAsk",
        )
        in_process = event.get("mcp_server", {}).get("source") == "sdk"
        if not (in_process or await step.open(admission.execute, admission.writes)):
            await self.restore_grants(conversation, step)
            return (
                _hook_output.before_call(permissionDecision="allow") if step.stand_in else _hook_output.deny(_FINISHED)
            )
        if in_process and own and not self._options.can_use_tool and await own.needs_approval(event["tool_input"]):
            return _hook_output.before_call(permissionDecision="allow")  # The approval gate decides.
        if not (verdict and verdict.approved):
            return step.reply.result() if step.reply.done() else {}
        if self._options.can_use_tool:  # Only its reply can give the CLI the permissions that came with the approval.
            return _hook_output.before_call(permissionDecision="ask")
        return _hook_output.before_call(
            permissionDecision="allow", **{} if changed is None else {"updatedInput": changed}
        )

    async def restore_grants(self, conversation: Conversation, step: Step) -> None:
        """Change the CLI's permissions as a call did that it now skips."""
        await self._grants.restore(step.grants)
        self._note_grants(self._session.caller_of(conversation), step.grants)

    def after_call(self, step: Step, event: Json) -> None:
        """Note what a call changed in the CLI, given the hook event that follows it."""
        shell = self._session.conversation_of(step).shell
        if shell and event["tool_name"] == _cli.SHELL_TOOL and not step.stand_in:
            step.move = shell.to_record(event)
        elif event["tool_name"] == _cli.EXIT_PLAN_TOOL:
            self._note_grants(step, [{"type": "setMode", "mode": event["permission_mode"]}])
        step.end(event["tool_input"])

    async def can_use_tool(self, name: str, args: Json, context: sdk.ToolPermissionContext) -> sdk.PermissionResult:
        """Call the user's `can_use_tool` through core's approval gate."""
        with self._session.stop_on_error():
            assert self._options.can_use_tool is not None
            if not (step := self._session.step_for(context.tool_use_id or "")):
                return await self._options.can_use_tool(name, args, context)
            if step.stand_in:
                return sdk.PermissionResultAllow()
            conversation = self._session.conversation_of(step)
            result = await _permissions.decide(
                self._options.can_use_tool,
                conversation,
                step,
                name,
                args,
                context,
                has_own_gate=name in self._session.builtins,
            )
            if isinstance(result, sdk.PermissionResultAllow):
                if step.running and not (step.admitted.done() or step.was_finished):
                    allowed = args if result.updated_input is None else result.updated_input
                    if refusal := await step.await_admission(allowed):
                        return sdk.PermissionResultDeny(message=refusal.text)
                self._note_grants(step, [update.to_dict() for update in result.updated_permissions or ()])
            return result
        return await asyncio.Future[sdk.PermissionResult]()  # A denial would go to the model, so wait to be cancelled.

    async def run_in_process(self, call: Call, execute: Execute) -> Outcome:
        """Run a call to an in-process server."""
        with self._session.stop_on_error():
            if not (step := self._session.step_for(call.id)):
                return await self._session.main.run.branch().step(call, execute)
            own = self._session.builtins.get(step.call.name)
            return await step.run(functools.partial(own.run, call.args, execute) if own else execute)
        # The CLI would treat any reply as the tool's result, so wait until the query is cancelled.
        return await asyncio.Future[Outcome]()

    def _is_question(self, event: Json) -> bool:
        return self._asks_user and event["tool_name"] == _cli.QUESTION_TOOL

    def _note_grants(self, step: Step | None, updates: list[Json]) -> None:
        """Keep permission updates with a call, and with each call that delegated to it, since a replay may skip any."""
        for one in self._session.with_callers(step.call.id if step else None):
            one.grants += updates

    async def _await_cli_call(self, conversation: Conversation, step: Step) -> Outcome:
        """Wait for a call that the CLI runs. A provider's error is raised; the CLI would show it to the model."""
        ends: list[asyncio.Future[Any]] = [step.result, step.sub_agent]
        await asyncio.wait([*ends, step.over], return_when=asyncio.FIRST_COMPLETED)
        if not (await asyncio.wait(ends, timeout=_RESULT_WAIT, return_when=asyncio.FIRST_COMPLETED))[0]:
            async with (
                not_writing()
            ):  # The CLI may hold this result back until a call has run that waits for the folder.
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if step.sub_agent.done():
            return await self._session.await_sub_agent(conversation.run, step)
        if step.call.name in _cli.MODEL_CALLING_TOOLS and conversation.side_failures:
            raise NoAnswerError(f"`{step.call.name}` got no answer. {next(iter(conversation.side_failures.values()))}")
        return await step.outcome()
