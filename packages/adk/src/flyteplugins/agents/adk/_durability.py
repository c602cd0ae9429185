"""The plug-in that makes the user's own `Runner` durable."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import logging
from collections.abc import AsyncGenerator
from typing import Any, Unpack

from google.adk.agents import InvocationContext, RunConfig
from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.genai import types

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import Request, RunOptions, unrecordable

from . import _commands, _identity, _output, _sdk
from ._handover import Give, Handover
from ._invocation import Invocation
from ._keywords import DurabilityKeywords
from ._scope import SDK, Shared
from ._snapshot import SessionStore

logger = logging.getLogger("flyteplugins.agents")

# Rounds of the event loop, in which Python closes a generator that its reader has left with `break`.
_CLOSING_ROUNDS = 3
_latest: dict[tuple[object, ...], Handover] = {}


class FlyteDurability(BasePlugin):
    """Makes a `Runner` durable, and with it `adk run`, `adk web` and `adk api_server`.

    Each message is a run. If it is interrupted, sending the same message to the same session resumes it. Once it has
    finished, the same text is a new run. In a Flyte task or a job, runs are numbered as those of `run_agent` are.

    A script that makes a new session at each start needs a `run_id`. It names all the messages that the script sends,
    and a restart replays those that have finished.

    Args:
        name: The plug-in's name in ADK.
        **options: `budget`, `labels`, `on_drift`, `approval_callback`, `on_wait`, `folder` and the other keywords of a
            durable run. They apply to each message. The runner's `run_async` takes them too, for one message.

    Raises:
        ConfigError: An option is invalid.

    Example:
        ```python
        app = App(name="shop", root_agent=agent, plugins=[FlyteDurability()])
        ```
    """

    def __init__(self, name: str = "flyte_durability", **options: Unpack[DurabilityKeywords]) -> None:
        if unknown := sorted(options.keys() - DurabilityKeywords.__annotations__.keys()):
            raise TypeError(f"FlyteDurability() got an unexpected keyword argument {unknown[0]!r}")
        super().__init__(name)
        self.options = RunOptions(**options)
        self._named_runs = _identity.NamedRuns(self.options.run_id) if self.options.run_id else None
        self._has_warned = False

    @property
    def name(self) -> str:
        """The plug-in's name. A runner reads it as it is built, which is a plug-in's only way to reach it."""
        if (built := _sdk.runner_being_built()) and "run_async" not in vars(built[0]):
            runner, command = built
            _commands.check_run_id(command, self.options.run_id)
            run_async = functools.partial(_run_async, runner, self, command)
            vars(runner)["run_async"] = functools.update_wrapper(run_async, runner.run_async)
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: types.Content
    ) -> None:
        """Refuse a run that is not being recorded. One that is recorded never calls this plug-in's hooks."""
        await self.before_run_callback(invocation_context=invocation_context)

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """As `on_user_message_callback`, for a run that has no message."""
        if not self.options.durable:
            return
        if invocation_context.live_request_queue is not None:
            raise unrecordable("A live session", "It has no turns. Use run_async, with StreamingMode.SSE for text.")
        raise ConfigError(
            "FlyteDurability was added after this runner had been built, so nothing would be recorded. Put it in "
            "App(plugins=...) before you make the runner."
        )


async def _run_async(
    runner: Runner, plugin: FlyteDurability, command: _sdk.Command, /, **keywords: Any
) -> AsyncGenerator[Event, None]:
    ours = {name: keywords.pop(name) for name in DurabilityKeywords.__annotations__ if name in keywords}
    message = _Message(runner, plugin, RunOptions(**ours), keywords)
    if command.makes_session:
        await message.choose_session(command)
    place = (asyncio.get_running_loop(), runner.app_name, message.store.user_id, message.store.session_id)
    await _let_previous_end(place)
    _latest[place] = task = Handover(message.answer, message.is_last)
    task.add_done_callback(lambda _: _latest.get(place) is task and _latest.pop(place))
    async with contextlib.aclosing(task.events()) as events:
        async for event in events:
            yield event


async def _let_previous_end(place: tuple[object, ...]) -> None:
    """If the caller has left the session's previous run with `break`, wait until that run's end has been recorded."""
    if previous := _latest.get(place):
        for _ in range(_CLOSING_ROUNDS):
            await asyncio.sleep(0)
        if previous.is_ending:
            await asyncio.wait([previous])


class _Aborted(BaseException):
    """Leaves a run unfinished after its `abort_signal`, at which ADK's generator simply ends."""


class _Message:
    """One call of the runner's `run_async`."""

    def __init__(self, runner: Runner, plugin: FlyteDurability, options: RunOptions, arguments: dict[str, Any]) -> None:
        if missing := [name for name in ("user_id", "session_id") if name not in arguments]:
            raise TypeError(f"Runner.run_async() is missing the keyword argument {missing[0]!r}")
        self.store = SessionStore(
            service=runner.session_service,
            app_name=runner.app_name,
            user_id=arguments["user_id"],
            session_id=arguments["session_id"],
            create=runner.auto_create_session,
        )
        self._runner, self._plugin, self._options = runner, plugin, options.with_defaults(plugin.options)
        self._named_runs = plugin._named_runs if self._options.durable and not options.run_id else None
        self._arguments = {**arguments, "run_config": arguments.get("run_config") or RunConfig()}
        self._shared = Shared(is_users_runner=True)

    async def choose_session(self, command: _sdk.Command) -> None:
        if self._options.durable and not self._options.run_id:
            self.store = await _commands.session_to_use(command, self.store, self._arguments.get("new_message"))
            self._arguments["session_id"] = self.store.session_id

    def is_last(self, event: Event) -> bool:
        """Many programs stop reading at the final answer, and that ends the run as it does in ADK."""
        self._shared.is_over = _output.is_last_answer(self._runner.agent, event)
        return self._shared.is_over

    async def answer(self, give: Give) -> None:
        message = self._arguments.get("new_message")
        if named := self._named_runs:
            run_id = named.take(self.store, message)
            self._options = dataclasses.replace(self._options, run_id=run_id)
        try:
            await self._answer(give)
        except BaseException as error:
            if named:
                named.give_back(run_id, self.store, message, has_failed=isinstance(error, Exception))
            if not isinstance(error, _Aborted):
                raise

    async def _default_id(self, conversation: _identity.Conversation, message: types.Content | None) -> str:
        run_id, is_recorded = await conversation.run_id(message)
        if is_recorded:
            logger.warning("This message belongs to run %r, so its recorded steps are replayed.", run_id)
        elif _identity.is_lost_in_a_restart(self.store) and not self._plugin._has_warned:
            self._plugin._has_warned = True
            logger.warning(
                "This session is kept in memory and has a random id, so a restarted program cannot resume its runs. "
                'Give it a fixed session_id, or name the work of a script with FlyteDurability(run_id="...").'
            )
        return run_id

    async def _answer(self, give: Give) -> None:
        runner, store, arguments = self._runner, self.store, self._arguments
        if (session := await store.find()) is None and not store.create:
            await store.read()
        conversation = _identity.Conversation(store, session)
        is_by_id = arguments.get("new_message") is None and arguments.get("invocation_id") and self._options.durable
        if is_by_id and (unfinished := await conversation.unfinished_message(arguments["invocation_id"])):
            state_delta = copy.deepcopy(unfinished.actions.state_delta) | (arguments.get("state_delta") or {})
            arguments |= {"new_message": unfinished.content, "state_delta": state_delta, "invocation_id": None}
        if message := arguments.get("new_message"):  # ADK and plug-ins edit it, and the caller may send it again.
            arguments["new_message"] = message.model_copy(update={"role": "user"}, deep=True)
        identity = _identity.run_input(store, arguments.get("new_message"))
        request: Request[object, None] = Request(input=identity, options=self._options)
        plugins = [plugin for plugin in runner.plugin_manager.plugins if not isinstance(plugin, FlyteDurability)]
        default_id = functools.partial(self._default_id, conversation, message)
        async with SDK.open_run(request, input=identity, agent_name=runner.agent.name, default_id=default_id) as run:
            self._shared.pauses = run.leaves_pauses_to_sdk
            if message:
                arguments["new_message"] = await _identity.as_first_sent(run, arguments["new_message"])
            invocation = Invocation(run, runner, store, self._shared)
            await invocation.run(plugins, arguments, give)
            if invocation.was_aborted:
                raise _Aborted
            run.finish(_output.last_result(runner.agent, invocation.events), None)
