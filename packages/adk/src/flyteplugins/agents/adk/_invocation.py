"""Answer one message within an open run. `run_agent` and `FlyteDurability` both come through here."""

import asyncio
import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.events import Event
from google.adk.plugins import BasePlugin, PluginManager
from google.adk.runners import Runner

from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.adapter import Run

from . import _artifacts, _compaction, _refusals, _sdk, _sign_in, _snapshot, _transcript, _waits
from ._custom import with_recorded_custom_agents
from ._handover import Give
from ._hooks import Callbacks
from ._nodes import Children
from ._plugin import Recording
from ._scope import SDK, Scope, Shared, current_scope, is_cancelling
from ._session import RecordedSession
from ._snapshot import SessionStore


class Invocation:
    """Runs a copy of a runner, whose agents, plug-ins and services record what they do.

    Attributes:
        events: The whole events that ADK has yielded.
        scope: That of ADK's latest invocation. Each pause that the run has waited at is followed by another.
    """

    def __init__(self, run: Run, runner: Runner, store: SessionStore, shared: Shared) -> None:
        self.events: list[Event] = []
        self.scope = Scope(run, shared, root=runner.agent.name)
        self._run, self._store, self._shared = run, store, shared
        self._runner = copy.copy(runner)
        vars(self._runner).pop("run_async", None)
        self._context: InvocationContext | None = None
        self._was_aborted = False

    async def run(self, plugins: list[BasePlugin], arguments: dict[str, Any], give: Give | None = None) -> None:
        """Run until ADK has ended and no wait is left, or until `give` returns false.

        Args:
            plugins: The user's plug-ins.
            arguments: Those of `Runner.run_async`.
            give: Gets each event.
        """
        await self._prepare(plugins, arguments)
        session, shared, pauses = self._shared.session, self._shared, 0
        try:
            with _unwrapping_our_errors():
                while await self._run_adk(arguments, give) and session and not (shared.pauses or self.was_aborted):
                    if not (message := await _waits.answers(self.scope, self.events, session.session.events)):
                        break
                    pauses += 1
                    arguments = {**arguments, "new_message": message, "state_delta": None, "invocation_id": None}
                    self.scope = self.scope.within((f"after-pause-{pauses}",))
        except asyncio.CancelledError:  # A step that an abort has cut short raises this too.
            if not shared.is_aborted() or is_cancelling():
                raise
            # ADK has then closed the invocation with its abort events, but has not yielded them.
            for event in filter(_sdk.is_abort_event, session.added if session else ()):
                if give and not await give(event):
                    break
        finally:
            for task in (tasks := list(shared.background)):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if session and not self.was_aborted:
            await session.finish(self._runner.agent.name)

    @property
    def was_aborted(self) -> bool:
        """Whether the caller's `abort_signal` has ended the invocation."""
        if self._context and self._context.is_aborted and not _sdk.has_aborted_itself(self._context):
            self._was_aborted = True  # Kept, since ADK marks any invocation that is cancelled as aborted by itself.
        return self._was_aborted

    async def _prepare(self, plugins: list[BasePlugin], arguments: dict[str, Any]) -> None:
        run, runner, shared, config = self._run, self._runner, self._shared, arguments["run_config"]
        _refusals.check_run(runner.agent, config, run.options)
        _sdk.cancel_unheard_senders(runner)
        shared.first_revision = run.revision
        runner.plugin_manager = PluginManager([recording := Recording(), *plugins])
        compaction = _compaction.recorded(runner.app.events_compaction_config, runner.agent)
        runner.app = runner.app.model_copy(update={"events_compaction_config": compaction})
        if run.options.durable:
            runner.plugin_manager = Callbacks(runner.plugin_manager, recording)
            store, is_users = self._store, shared.is_users_runner
            sent = arguments.get("state_delta") or {}
            start = await _snapshot.start(
                store, run, config.get_session_config, copy_history=not is_users, state_delta=sent
            )
            if not (is_users or plugins or runner.credential_service):  # A plug-in may supply a credential too.
                _sign_in.check_declared(runner.agent, {**start.stored.state, **sent})
            fixes_ids = not store.private or compaction is not None
            session = RecordedSession(store, run, start, fixes_ids=fixes_ids, rereads=not is_users)
            runner.session_service = shared.session = session
            shared.is_aborted = lambda: is_users and self.was_aborted
            session.should_store = self._should_store
            session.on_event = functools.partial(_transcript.note_appended, session.session)
            _sdk.use_session(runner, session.session)
            _sdk.on_invocation(runner, session.invocation_id, functools.partial(setattr, self, "_context"))
            if runner.artifact_service:
                runner.artifact_service = _artifacts.saving_once(runner.artifact_service, _next_note)
        if not isinstance(runner.agent, BaseAgent):
            runner.agent = _sdk.with_context_hook(runner.agent, lambda root: Children(current_scope()).adopt(root))
        elif shared.records_custom_agents:
            runner.agent = with_recorded_custom_agents(runner.agent)

    def _should_store(self, event: Event) -> bool:
        """ADK closes an interrupted invocation with events of its own. The attempt that goes on must not find them."""
        if is_cancelling():
            return not (event.error_code or self._run.suspending)
        return not (_sdk.is_abort_event(event) and self.was_aborted)

    async def _run_adk(self, arguments: dict[str, Any], give: Give | None) -> bool:
        """Return whether ADK came to its end."""
        shared = self._shared
        with self.scope.entered():
            async with contextlib.aclosing(SDK.wrap_call(self._runner.run_async)(**arguments)) as stream:
                async for event in stream:
                    if shared.session and not shared.is_users_runner:
                        _refusals.check_event(event)
                    if not event.partial:
                        self.events.append(event)
                    # A client that saw a request which the run waits for would answer it too.
                    is_ours = shared.session and not shared.pauses and _waits.requests_in(event)
                    if give and not is_ours and not await give(event):
                        return False
        return True


def _next_note(name: str) -> tuple[Run, str]:
    scope = current_scope()
    return scope.run, "/".join(scope.unique_names(name))


@contextlib.contextmanager
def _unwrapping_our_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(cause := error.__cause__, AgentError):  # ADK wraps what a plug-in raises.
            raise cause from cause.__cause__
        raise
