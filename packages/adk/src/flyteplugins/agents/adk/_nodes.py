"""Record the nodes of a workflow, and those that a node or a tool starts with `run_node`, as steps."""

import asyncio
import itertools
import logging
from typing import Any

from google.adk.agents import BaseAgent, Context
from google.adk.workflow import BaseNode, Workflow

from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core.adapter import Outcome

from . import _artifacts, _codec, _direct, _refusals, _sdk, _transcript
from ._custom import with_recorded_custom_agents
from ._order import EndOrder
from ._scope import Scope
from ._steps import NotRecordedError, input_digest, run_step
from ._transcript import Transcript

logger = logging.getLogger("flyteplugins.agents")

_ACTIONS = ("transfer_to_agent", "skip_summarization")


def _is_step(node: BaseNode) -> bool:
    """Whether a node runs code of its own. An agent's turns and calls are steps already, and the others only hold."""
    return not isinstance(node, BaseAgent | Workflow | _sdk.ParallelWorker)


class Children:
    """Runs the nodes that one workflow, node or tool call starts.

    Attributes:
        errors: The exceptions with which nodes have ended.
    """

    def __init__(self, scope: Scope) -> None:
        self.errors: list[Exception] = []
        self._scope = scope
        self._order = EndOrder(scope)
        self._taken: set[str] = set()
        self._below: dict[str, Children] = {}

    def adopt(self, parent: Context) -> None:
        self._scope.shared.contexts.add(parent)
        _sdk.run_children_with(parent, self._run)

    async def _run(
        self, parent: Context, node: BaseNode, node_input: object, *, resume_inputs: Any = None, **options: Any
    ) -> Context:
        scope = self._scope
        scope.has_started_work = True
        _refusals.check_one_agent(node, scope.run.options)
        name = self._take_name(f"{node.name}@{options.get('run_id') or 1}")
        below = self._below.setdefault(name, Children(scope.within((*scope.prefix, name))))
        if isinstance(node, BaseAgent) and scope.shared.records_custom_agents:
            node = with_recorded_custom_agents(node)
        node = _direct.with_recorded_classifier(node, below._scope)
        running = _NodeRun(node, below._scope, below, _sdk.NodeRunner(node=node, parent_ctx=parent, **options))
        if not scope.run.options.durable:
            return await running.live(node_input, resume_inputs)
        has_succeeded = False
        try:
            async with self._order.turn_of(name) as had_ended:
                context = await (running.step if _is_step(node) else running.live)(node_input, resume_inputs)
                if not had_ended:
                    await self._order.record_end(name, failed=context.error is not None)
            self.errors += filter(None, [context.error])
            has_succeeded = context.error is None
            return context
        finally:
            if not has_succeeded:  # A parent that tries again comes back to the same records.
                self._taken.remove(name)

    def _take_name(self, wanted: str) -> str:
        names = itertools.chain([wanted], (f"{wanted}.{number}" for number in itertools.count(2)))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name


class _NodeRun:
    """One run of a node, with the retries of its `retry_config`."""

    def __init__(self, node: BaseNode, scope: Scope, children: Children, runner: _sdk.NodeRunner) -> None:
        self._node, self._scope, self._children, self._runner = node, scope, children, runner
        self._transcript: Transcript | None = None
        self._context: Context
        runner.on_context = self._on_context

    def _on_context(self, context: Context) -> None:
        self._context = context
        self._children.adopt(context)
        _transcript.tap(_sdk.invocation(context))
        if self._transcript and _sdk.yields_only_at_end(self._node):
            # The node has acted by then, so it is recorded before the caller can stop at its event.
            self._transcript.holds = lambda event: event.node_info.path == context.node_path and not event.error_code

    async def live(self, node_input: object, resume_inputs: Any) -> Context:
        with self._scope.entered():
            return await self._runner.run(node_input, resume_inputs=resume_inputs)

    async def step(self, node_input: object, resume_inputs: Any) -> Context:
        invocation = _sdk.invocation(self._runner.context_without_running(resume_inputs))
        digest, was_stopped = input_digest(node_input), False  # The node may edit its input.

        async def execute() -> Outcome:
            nonlocal was_stopped
            self._transcript = transcript = Transcript(invocation.session, self._scope.shared, watch_state=True)
            try:
                with transcript.collecting(), _artifacts.saved_from(_artifacts.IN_STEP):
                    await self.live(node_input, resume_inputs)
                self._scope.check_not_cut_short()
            except asyncio.CancelledError:
                if not (was_stopped := self._scope.shared.is_over):
                    raise
            if self._context.error:
                raise self._context.error
            return self._outcome(transcript, digest)

        try:
            outcome = await run_step(self._scope, self._node.name, execute, given=node_input)
        except Exception as error:
            if error is not self._context.error:
                raise
            outcome = None  # ADK takes the error from the context.
        if was_stopped:
            raise asyncio.CancelledError
        if outcome and outcome.replayed:
            await self._restore(outcome)
        elif self._transcript:
            await self._transcript.release(_sdk.invocation(self._context))
        return self._context

    def _outcome(self, transcript: Transcript, digest: str | None) -> Outcome:
        context, name = self._context, self._node.name
        output = transcript.value(f"the output of {name!r}", context.output)
        extra = transcript.capture() | {
            "route": context.route,
            "interrupts": sorted(context.interrupt_ids),
            "branch": context.branch,
            **{action: getattr(context.actions, action) for action in _ACTIONS},
        }
        if transcript.problem:
            then = "runs the node again" if self._node.rerun_on_resume else "stops there"
            logger.warning("The node %r made %s, which cannot be stored. A resume %s.", name, transcript.problem, then)
        if transcript.asks_for_sign_in or (transcript.problem and self._node.rerun_on_resume):
            raise NotRecordedError
        if transcript.problem:
            return Outcome(value=None, extra={"input": digest, "unstorable": transcript.problem})
        return Outcome(value=output, extra={"input": digest, **extra})

    async def _restore(self, outcome: Outcome) -> None:
        context, record = self._context, outcome.extra
        if problem := record.get("unstorable"):
            raise UnstorableResultError(
                f"The node {self._node.name!r} made {problem}, which could not be stored, so the run cannot go on "
                "without repeating the node. If that is safe, give it rerun_on_resume=True and send a new message."
            )
        await _transcript.replay(record, _sdk.invocation(context))
        context.output, context.route = _codec.untagged(outcome.value), record["route"]
        _sdk.invocation(context).branch = record["branch"]
        _sdk.add_interrupts(context, record["interrupts"])
        for action in _ACTIONS:
            setattr(context.actions, action, record[action])
