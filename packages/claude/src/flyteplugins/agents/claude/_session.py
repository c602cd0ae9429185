"""Route the requests, hooks and messages of one CLI process to the steps that they belong to."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from typing import Any

import claude_agent_sdk as sdk

from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.adapter import Call, Json, Memory, Outcome, Run, Sdk, not_writing, unrecordable

from . import _cli, _hook_output, _options, _permissions
from ._admission import Admission
from ._builtin import Builtin
from ._calls import Execute, Step
from ._errors import BadAnswerError, NoAnswerError
from ._gateway import Exchange, ProviderError
from ._grants import Grants
from ._model import Conversation
from ._responses import Responses, is_interrupted
from ._sdk import Control
from ._seen import SeenFiles
from ._shell import Shell, check_worktree

SDK = Sdk(name="claude", bad_answer=(BadAnswerError,), no_answer=(NoAnswerError, sdk.CLIConnectionError))
# The CLI announces a sub-agent on its output while that agent's first request comes in over HTTP.
_ANNOUNCEMENT_WAIT = 60
# The CLI also starts agents for its own purposes, and announces none of those.
_START_WAIT = 5
# How long a call keeps the run's folder after its tool has returned, for hooks such as a formatter.
_RESULT_WAIT = 0.5
# The parts of a result that depend on how hooks ended the run.
_ENDING = ("result", "structured_output", "terminal_reason", "stop_reason", "num_turns")
_DENIED = "This call was denied."
_FINISHED = "This call finished in an earlier attempt of the run."


class Session:
    """The state of one CLI process.

    `stopped` gets the first exception that must end the attempt. If the CLI saw that exception, it would show it to
    the model, or retry. `core_tools` names the tools that core made and that we serve. `builtins` are the others that
    have our options, by the CLI's names for them.
    """

    def __init__(
        self, run: Run, options: sdk.ClaudeAgentOptions, core_tools: Collection[str], builtins: Mapping[str, Builtin]
    ) -> None:
        loop = asyncio.get_running_loop()
        self.stopped: asyncio.Future[Exception] = loop.create_future()
        self.control = Control()
        self.builtins = builtins
        self._asks_user = not (options.can_use_tool and run.leaves_pauses_to_sdk)
        self._conversations: list[Conversation] = []
        self._grants = Grants(options, self.control)
        self._callers: dict[Conversation, Step] = {}
        self._durable = run.options.durable
        self._needs_gateway = run.options.durable or bool(run._attempt.meters)  # It also counts a budget's turns.
        self._options = options
        self._core_tools = core_tools
        self._shell = Shell(options)
        self.main = self._conversation(run, _options.instructions(options), _options.settings(options), self._shell)
        self._agents = collections.defaultdict[str, asyncio.Future[Conversation]](loop.create_future)
        self._steps: dict[str, tuple[Conversation, Step]] = {}
        self._got_request = False
        # A CLI that is shutting down reports the calls that it abandons as errors, which must not be recorded.
        self.ending = False

    @property
    def answered(self) -> bool:
        """Whether the main agent's last request got an answer."""
        return self._got_request and not self.main.failure and not self.main.side_failures

    @property
    def failure(self) -> ProviderError | None:
        """The error of the main agent's last turn, if that got no answer."""
        return self.main.failure

    async def answer(self, exchange: Exchange) -> None:
        """Handle a model request from the CLI."""
        self._got_request = True
        await self.control.frames.join()  # They have the results that the request follows.
        with self._stop_on_error():
            if not (self.stopped.done() or self.ending):
                await (await self._conversation_for(exchange.headers.get(_cli.AGENT_HEADER))).answer(exchange)

    def exchange(self) -> Memory:
        return self.main.exchange()

    def take_several_prompts(self) -> None:
        self.main.responses = Responses(self.main.notes, self.control)

    def find(self, call_id: str) -> Step | None:
        return self._steps[call_id][1] if call_id in self._steps else None

    def with_callers(self, call_id: str | None) -> Iterator[Step]:
        """Yield a call, and then each call that delegated to it."""
        step = self.find(call_id or "")
        while step:
            yield step
            step = self._callers.get(self._steps[step.call.id][0])

    def with_notices(self, value: Json) -> Json:
        """Return part of a transcript with the notices of replayed hooks in place of their placeholders."""
        if isinstance(value, dict):
            return {name: self.with_notices(part) for name, part in value.items()}
        if isinstance(value, list):
            return list(map(self.with_notices, value))
        for conversation in self._conversations if isinstance(value, str) else ():
            value = conversation.with_notices(value)
        return value

    def needs_admission(self, event: Json) -> bool:
        """Whether the call in a `PreToolUse` event may have to wait for a person."""
        return event["tool_name"] in self.builtins or self._is_question(event)

    def _is_question(self, event: Json) -> bool:
        return self._asks_user and event["tool_name"] == _cli.QUESTION_TOOL

    async def locate(self, event: Json) -> tuple[Conversation | None, Step | None]:
        """Return the conversation and the call that a hook's event belongs to, as far as they are recorded."""
        if event.get("tool_use_id") in self._steps:
            return self._steps[event["tool_use_id"]]
        if event["hook_event_name"] == "UserPromptSubmit":
            await self.control.frames.join()  # They have the end of the response before.
        conversation = self.main
        if agent_id := event.get("agent_id"):
            known = self._agents[agent_id]
            if event["hook_event_name"] == "SubagentStart":
                await asyncio.wait([known], timeout=_START_WAIT)
            if not known.done():
                return None, None
            conversation = known.result()
        return conversation, None

    async def before_call(self, event: Json, *, is_denied: bool = False) -> Json:
        """Start the step of a call that the CLI is about to run, and return our `PreToolUse` hook's output.

        `is_denied` says that one of the user's hooks keeps the call from running.
        """
        if self.stopped.done():
            return _hook_output.deny("The run has stopped.")
        if event["tool_name"] == _cli.OUTPUT_TOOL or not (step := self._step(event["tool_use_id"])):
            return {}
        conversation, step.announced = self._steps[step.call.id][0], True
        for earlier in conversation.steps:
            await earlier.wait_until_recorded()
        conversation.files.learn_from(conversation.steps)
        end = conversation.responses and await conversation.end()
        if conversation.responses and end and (step.key in end["cut"] or not step.was_finished):
            await conversation.responses.interrupt_again()
            return _hook_output.deny(_FINISHED)
        if conversation.shell and not step.was_finished and not event["tool_name"].startswith("mcp__"):
            conversation.shell.before_call(event, step.start_folder)
        if conversation in self._callers and not event["tool_name"].startswith("mcp__"):
            await check_worktree(conversation.notes, event["cwd"], self._shell.root)
        own = None if is_denied else self.builtins.get(event["tool_name"])
        gates_itself = step.call.name in self._core_tools or own is not None
        verdict = await _permissions.earlier_verdict(
            self._options.can_use_tool, conversation, step, event, gates_itself=gates_itself
        )
        if verdict and _permissions.interrupts(verdict):
            if not conversation.responses:
                raise NoAnswerError(f"can_use_tool denied `{step.call.name}` and interrupted the run: {verdict.reason}")
            await conversation.responses.interrupt_again()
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
        self._note_grants(self._callers.get(conversation), step.grants)

    def after_call(self, step: Step, event: Json) -> None:
        """Note what a call changed in the CLI, given the hook event that follows it."""
        shell = self._steps[step.call.id][0].shell
        if shell and event["tool_name"] == _cli.SHELL_TOOL and not step.stand_in:
            step.move = shell.to_record(event)
        elif event["tool_name"] == _cli.EXIT_PLAN_TOOL:
            self._note_grants(step, [{"type": "setMode", "mode": event["permission_mode"]}])
        step.end(event["tool_input"])

    def _note_grants(self, step: Step | None, updates: list[Json]) -> None:
        """Keep permission updates with a call, and with each call that delegated to it, since a replay may skip any."""
        for one in self.with_callers(step.call.id if step else None):
            one.grants += updates

    @contextlib.asynccontextmanager
    async def ending_on_error(self) -> AsyncIterator[None]:
        """End the attempt if the block raises. The CLI would act on any reply, so the block then never returns."""
        with self._stop_on_error():
            yield
            return
        await asyncio.Future[None]()

    async def can_use_tool(self, name: str, args: Json, context: sdk.ToolPermissionContext) -> sdk.PermissionResult:
        """Call the user's `can_use_tool` through core's approval gate."""
        with self._stop_on_error():
            assert self._options.can_use_tool is not None
            if not (step := self._step(context.tool_use_id or "")):
                return await self._options.can_use_tool(name, args, context)
            if step.stand_in:
                return sdk.PermissionResultAllow()
            conversation = self._steps[step.call.id][0]
            result = await _permissions.decide(
                self._options.can_use_tool, conversation, step, name, args, context, has_own_gate=name in self.builtins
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
        with self._stop_on_error():
            if not (step := self._step(call.id)):
                return await self.main.run.branch().step(call, execute)
            own = self.builtins.get(step.call.name)
            return await step.run(functools.partial(own.run, call.args, execute) if own else execute)
        # The CLI would treat any reply as the tool's result, so wait until the query is cancelled.
        return await asyncio.Future[Outcome]()

    def on_message(self, message: sdk.Message) -> None:
        """Handle a message from the CLI."""
        if isinstance(message, sdk.UserMessage) and isinstance(message.content, list):
            for block in message.content:
                if isinstance(block, sdk.ToolResultBlock) and block.tool_use_id in self._steps:
                    step = self._steps[block.tool_use_id][1]
                    step.report(vars(block))
                    if self._durable and not step.task and not block.is_error:
                        what = f"`{step.call.name}`, which the CLI ran without calling our hooks,"
                        self._stop(unrecordable(what, "Look for a setting that turns hooks off."))
        elif isinstance(message, sdk.HookEventMessage) and message.subtype == "hook_response":
            self._note_command_hook(message.data)
        elif isinstance(message, sdk.TaskStartedMessage) and message.tool_use_id in self._steps:
            announced = self._steps[message.tool_use_id][1].sub_agent
            if message.task_type == "local_agent" and not announced.done():
                announced.set_result(message.task_id)
        elif (
            isinstance(message, sdk.AssistantMessage)
            and not message.error
            and self._needs_gateway
            and not self._got_request
        ):
            self._stop(_gateway_bypassed_error())

    async def end_response(self, result: sdk.ResultMessage) -> sdk.ResultMessage:
        """Check the result of a response, and return it without the traces of a replay."""
        responses = self.main.responses
        if responses:
            responses.stop_waiting()
            for _, step in self._steps.values() if is_interrupted(result) else ():
                step.abandon()
            for conversation in self._conversations:
                await conversation.settle()
        if not result.is_error:
            # A hook can reject the prompt, and the CLI then sends no request at all.
            if self._needs_gateway and not self._got_request and result.model_usage and not self.main.is_resumed:
                raise _gateway_bypassed_error()
            if self._durable and result.deferred_tool_use:
                raise unrecordable(f"The deferred call of `{result.deferred_tool_use.name}`", "Allow or deny it.")
        for step in self.main.steps if responses or not result.is_error else ():
            await step.ensure_recorded(None)
        # We skip a finished call by denying it. That counts as a denial only if the call was refused the first time.
        steps = [step for _, step in self._steps.values()]
        skipped = {step.call.id for step in steps if step.skipped and not (step.restored or {}).get("refused")}
        denials = [denial for denial in result.permission_denials or () if denial["tool_use_id"] not in skipped]
        end = await self.main.end() if responses or not result.is_error else None
        result = dataclasses.replace(result, permission_denials=denials, **end["result"] if end else {})
        if responses:
            await self.main.end_response(result)
        return result

    async def record_end(self, result: sdk.ResultMessage) -> None:
        """Record where the run finished, so that no hook can end a replay elsewhere."""
        if not self.main.responses:
            await self.main.record_end({name: getattr(result, name) for name in _ENDING})

    async def aclose(self) -> None:
        """Finish recording the results that have arrived, and cancel the other calls."""
        tasks = {step.task: step for _, step in self._steps.values() if step.task}
        for task, step in tasks.items():
            if not step.result.done():
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _conversation(
        self, run: Run, instructions: object, settings: object = None, shell: Shell | None = None
    ) -> Conversation:
        run.works_in(self._shell.root)

        def on_step(step: Step) -> None:
            self._steps[step.call.id] = made, step

        made = Conversation(run, instructions, settings, on_step, shell, SeenFiles(self._shell.root))
        made.responses = self._conversations[0].responses if self._conversations else None
        self._conversations.append(made)
        return made

    async def _conversation_for(self, agent_id: str | None) -> Conversation:
        if agent_id is None:
            return self.main
        known = self._agents[agent_id]
        await asyncio.wait([known], timeout=_ANNOUNCEMENT_WAIT)
        if not known.done():
            raise unrecordable("An agent that works outside any tool call", "Delegate with the Agent tool.")
        return known.result()

    def _step(self, call_id: str) -> Step | None:
        if call_id in self._steps:
            return self._steps[call_id][1]
        if self._durable:
            raise (
                AgentError(f"The CLI made the call {call_id!r}, which is in no recorded turn.")
                if self._got_request
                else _gateway_bypassed_error()
            )
        return None

    def _note_command_hook(self, response: Json) -> None:
        """Keep what a hook from a settings file decided after a call. The CLI names only the call's tool."""
        kind, _, tool = response["hook_name"].partition(":")
        if kind in ("PostToolUse", "PostToolUseFailure"):
            for _, step in reversed(self._steps.values()):
                if step.running and step.call.name == tool:
                    step.after_hooks.add_command(kind, output := _hook_output.of_command(response))
                    step.notices += _hook_output.feedback(kind, tool, output)
                    return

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
            return await self._await_sub_agent(conversation.run, step)
        if step.call.name in _cli.MODEL_CALLING_TOOLS and conversation.side_failures:
            raise NoAnswerError(f"`{step.call.name}` got no answer. {next(iter(conversation.side_failures.values()))}")
        return await step.outcome()

    async def _await_sub_agent(self, parent: Run, step: Step) -> Outcome:
        name, agent_id = step.call.args.get("subagent_type") or step.call.name, step.sub_agent.result()
        async with SDK.open_sub_run(parent, name=name, input=step.call.args) as run:
            definition = (self._options.agents or {}).get(name)
            conversation = self._conversation(run, definition and definition.prompt)
            self._callers[conversation] = step
            self._agents[agent_id].set_result(conversation)
            try:
                outcome = await step.outcome()
            finally:
                del self._agents[agent_id]
            for last in conversation.steps if not step.has_ended else ():  # It was interrupted.
                last.abandon()
            if conversation.failure:
                raise NoAnswerError(
                    f"The sub-agent {name!r} got no answer. {conversation.failure}"
                ) from conversation.failure
            for last in conversation.steps:
                await last.ensure_recorded(None)
            run.finish(outcome.value, None)
        return outcome

    @contextlib.contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the run raises it
            self._stop(error)

    def _stop(self, error: Exception) -> None:
        if not self.stopped.done():
            self.stopped.set_result(error)


def _gateway_bypassed_error() -> AgentError:
    return unrecordable(
        "A run whose CLI sends no request through the recording gateway",
        "Look for a managed setting that fixes ANTHROPIC_BASE_URL or picks another provider.",
    )
