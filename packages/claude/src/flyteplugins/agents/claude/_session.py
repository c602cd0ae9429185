"""Route the requests, hooks and messages of one CLI process to the steps that they belong to."""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Iterator, Mapping

import claude_agent_sdk as sdk

from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.adapter import Json, Memory, Outcome, Run, Sdk, unrecordable

from . import _cli, _hook_output, _options
from ._builtin import Builtin
from ._calls import Step
from ._cost import TOTALS, SkippedCost
from ._errors import BadAnswerError, NoAnswerError
from ._gateway import Exchange, ProviderError
from ._model import Conversation
from ._responses import Responses, is_interrupted
from ._sdk import Control
from ._seen import SeenFiles
from ._shell import Shell

SDK = Sdk(name="claude", bad_answer=(BadAnswerError,), no_answer=(NoAnswerError, sdk.CLIConnectionError))
# The CLI announces a sub-agent on its output while that agent's first request comes in over HTTP.
_ANNOUNCEMENT_WAIT = 60
# The CLI also starts agents for its own purposes, and announces none of those.
_START_WAIT = 5
# The parts of a result that depend on how hooks ended the run, or on calls that a replay skips.
_ENDING = ("result", "structured_output", "terminal_reason", "stop_reason", "num_turns", *TOTALS)


class Session:
    """The state of one CLI process.

    `stopped` gets the first exception that must end the attempt. If the CLI saw that exception, it would show it to
    the model, or retry. `builtins` are the built-in and MCP tools that have our options, by the CLI's names for them.
    """

    def __init__(self, run: Run, options: sdk.ClaudeAgentOptions, builtins: Mapping[str, Builtin]) -> None:
        loop = asyncio.get_running_loop()
        self.stopped: asyncio.Future[Exception] = loop.create_future()
        self.control = Control()
        self.builtins = builtins
        self._conversations: list[Conversation] = []
        self._callers: dict[Conversation, Step] = {}
        self._durable = run.options.durable
        self._needs_gateway = run.options.durable or bool(run._attempt.meters)  # It also counts a budget's turns.
        self._options = options
        self.shell = Shell(options)
        self.main = self._conversation(run, _options.instructions(options), _options.settings(options), self.shell)
        self._agents = collections.defaultdict[str, asyncio.Future[Conversation]](loop.create_future)
        self._steps: dict[str, tuple[Conversation, Step]] = {}
        self._got_request = False
        self.skipped_cost = SkippedCost()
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
        with self.stop_on_error():
            if not (self.stopped.done() or self.ending):
                await (await self._conversation_for(exchange.headers.get(_cli.AGENT_HEADER))).answer(exchange)

    def exchange(self) -> Memory:
        return self.main.exchange()

    def take_several_prompts(self, on_interrupt: Callable[[float], None]) -> None:
        self.main.responses = Responses(self.main.notes, self.control, on_interrupt)

    def find(self, call_id: str) -> Step | None:
        return self._steps[call_id][1] if call_id in self._steps else None

    def step_for(self, call_id: str) -> Step | None:
        """Return the step of a call that the CLI is making. Only a run that is not recorded may have none."""
        if call_id in self._steps:
            return self._steps[call_id][1]
        if self._durable:
            raise (
                AgentError(f"The CLI made the call {call_id!r}, which is in no recorded turn.")
                if self._got_request
                else _gateway_bypassed_error()
            )
        return None

    def conversation_of(self, step: Step) -> Conversation:
        return self._steps[step.call.id][0]

    def caller_of(self, conversation: Conversation) -> Step | None:
        """Return the call that started a sub-agent's conversation."""
        return self._callers.get(conversation)

    def with_callers(self, call_id: str | None) -> Iterator[Step]:
        """Yield a call, and then each call that delegated to it."""
        step = self.find(call_id or "")
        while step:
            yield step
            step = self.caller_of(self.conversation_of(step))

    def with_notices(self, value: Json) -> Json:
        """Return part of a transcript with the notices of replayed hooks in place of their placeholders."""
        if isinstance(value, dict):
            return {name: self.with_notices(part) for name, part in value.items()}
        if isinstance(value, list):
            return list(map(self.with_notices, value))
        for conversation in self._conversations if isinstance(value, str) else ():
            value = conversation.with_notices(value)
        return value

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

    async def await_sub_agent(self, parent: Run, step: Step) -> Outcome:
        """Record the sub-agent that a call has started as a run within `parent`, and return the call's outcome."""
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
    def stop_on_error(self) -> Iterator[None]:
        """End the attempt if the block raises, and go on after the block."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the run raises it
            self.stop(error)

    @contextlib.asynccontextmanager
    async def ending_on_error(self) -> AsyncIterator[None]:
        """End the attempt if the block raises. The CLI would act on any reply, so the block then never returns."""
        with self.stop_on_error():
            yield
            return
        await asyncio.Future[None]()

    def on_message(self, message: sdk.Message) -> None:
        """Handle a message from the CLI."""
        if isinstance(message, sdk.UserMessage) and isinstance(message.content, list):
            for block in message.content:
                if isinstance(block, sdk.ToolResultBlock) and block.tool_use_id in self._steps:
                    step = self._steps[block.tool_use_id][1]
                    step.report(vars(block))
                    if self._durable and not step.task and not block.is_error:
                        what = f"`{step.call.name}`, which the CLI ran without calling our hooks,"
                        self.stop(unrecordable(what, "Look for a setting that turns hooks off."))
        elif isinstance(message, sdk.HookEventMessage) and message.subtype == "hook_response":
            self._note_command_hook(message.data)
        elif isinstance(message, sdk.TaskStartedMessage) and message.tool_use_id in self._steps:
            announced = self._steps[message.tool_use_id][1].sub_agent
            if message.task_type == "local_agent" and not announced.done():
                announced.set_result(message.task_id)
        elif (
            isinstance(message, sdk.AssistantMessage)
            and not message.error
            and message.model != _cli.NO_MODEL
            and self._needs_gateway
            and not self._got_request
        ):
            self.stop(_gateway_bypassed_error())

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
        recorded = end["result"] if end else {}
        costly = {step.call.id for step in steps if step.skipped and step.used_model}
        result = self.skipped_cost.added_to(result, recorded, costly)
        result = dataclasses.replace(result, permission_denials=denials, **recorded)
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
        run.works_in(self.shell.root)

        def on_step(step: Step) -> None:
            self._steps[step.call.id] = made, step

        made = Conversation(run, instructions, settings, on_step, shell, SeenFiles(self.shell.root))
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

    def _note_command_hook(self, response: Json) -> None:
        """Keep what a hook from a settings file decided after a call. The CLI names only the call's tool."""
        kind, _, tool = response["hook_name"].partition(":")
        if kind in ("PostToolUse", "PostToolUseFailure"):
            for _, step in reversed(self._steps.values()):
                if step.running and step.call.name == tool:
                    step.after_hooks.add_command(kind, output := _hook_output.of_command(response))
                    step.notices += _hook_output.feedback(kind, tool, output)
                    return

    def stop(self, error: Exception) -> None:
        """End the attempt with `error`, unless it has one already."""
        if not self.stopped.done():
            self.stopped.set_result(error)


def _gateway_bypassed_error() -> AgentError:
    return unrecordable(
        "A run whose CLI sends no request through the recording gateway",
        "Look for a managed setting that fixes ANTHROPIC_BASE_URL or picks another provider.",
    )
