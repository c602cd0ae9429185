"""The stand-in backend's actions service, through which tasks start their children. Paths are in flyteorg/flyte."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from typing import Any

from cluster.executor import ENDS, SUCCESSES, Action, Executor
from cluster.pods import Pods
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from flyteidl2.actions import actions_service_pb2 as service
from flyteidl2.actions.actions_service_connect import ActionsService
from flyteidl2.common import phase_pb2, run_pb2
from flyteidl2.workflow import state_service_pb2


class Actions(ActionsService):  # type: ignore[misc]
    """Follows actions/k8s/client.go. `history` has every action, including those that the service has forgotten.

    With `keeps_traces`, a restarted task is told of the traces that it recorded. Upstream does not tell it.
    """

    def __init__(self, pods: Pods, variables: Mapping[str, str]) -> None:
        self.executor = Executor(pods, variables, self.publish)
        self.history: list[Action] = []
        self.keeps_traces = True
        self.traces: list[Any] = []
        self._remembered: dict[tuple[str, str], Action] = {}
        self._snapshots = defaultdict[tuple[str, str], dict[str, Any]](dict)
        self._watchers = defaultdict[tuple[str, str], list[asyncio.Queue[Any]]](list)

    async def enqueue(self, request: Any, ctx: object) -> Any:
        """actions/service/actions_service.go reports a missing parent, and a task that exists, as internal errors."""
        spec = request.action
        if spec.HasField("trace"):
            self.traces.append(spec.trace)
            output = spec.trace.outputs.output_uri
            self.publish(Action(spec, None), spec.trace.phase, keep=self.keeps_traces, output_uri=output)
        elif (parent := self._remembered.get((spec.action_id.run.name, spec.parent_action_name))) is None:
            raise ConnectError(Code.INTERNAL, f"The parent action {spec.parent_action_name} was not found.")
        elif not self.add(Action(spec, parent.run_spec)) and spec.HasField("task"):
            raise ConnectError(Code.INTERNAL, f"The action {spec.action_id.name} already exists.")
        return service.EnqueueResponse()

    async def watch_for_updates(self, request: Any, ctx: object) -> AsyncIterator[Any]:
        key, queue = (request.parent_action_id.run.name, request.parent_action_id.name), asyncio.Queue[Any]()
        self._watchers[key].append(queue)
        try:
            for update in list(self._snapshots[key].values()):
                yield service.WatchForUpdatesResponse(action_update=update)
            yield service.WatchForUpdatesResponse(control_message=state_service_pb2.ControlMessage(sentinel=True))
            while (update := await queue.get()) is not None:
                yield service.WatchForUpdatesResponse(action_update=update)
        finally:
            self._watchers[key].remove(queue)

    async def abort(self, request: Any, ctx: object) -> Any:
        if not self.delete((request.action_id.run.name, request.action_id.name)):
            raise ConnectError(Code.INTERNAL, f"The action {request.action_id.name} was not found.")
        return service.AbortResponse()

    def add(self, action: Action) -> bool:
        """Start an action, unless one with its name is remembered."""
        if self._remembered.setdefault(action.key, action) is not action:
            return False
        self.history.append(action)
        if source := self._recoverable(action):
            value = source.update.value if source.update.HasField("value") else None
            self.publish(action, phase_pb2.ACTION_PHASE_RECOVERED, output_uri=source.update.output_uri, value=value)
        elif action.spec.HasField("condition"):
            self.publish(action, phase_pb2.ACTION_PHASE_RUNNING)
        else:
            self.publish(action, phase_pb2.ACTION_PHASE_QUEUED)
            action.job = asyncio.create_task(self.executor.execute(action))
        return True

    def find(self, action_id: Any) -> Action:
        for action in self.history:
            if action.key == (action_id.run.name, action_id.name):
                return action
        raise ConnectError(Code.NOT_FOUND, f"The action {action_id.name} was not found.")

    def delete(self, key: tuple[str, str]) -> bool:
        """Forget an action and, as Kubernetes does through owner references, its children. Their pods get SIGTERM."""
        if (action := self._remembered.pop(key, None)) is None:
            return False
        if not action.ended.is_set():
            if action.job:
                action.job.cancel()
            for pod in action.pods[-1:]:
                pod.evict()
            self.publish(action, phase_pb2.ACTION_PHASE_ABORTED)
        del self._snapshots[key[0], action.spec.parent_action_name][key[1]]
        for child in list(self._snapshots[key]):
            self.delete((key[0], child))
        return True

    def forget_finished(self) -> None:
        """executor/pkg/controller/garbage_collector.go does this an hour after an action has ended."""
        for action in list(self._remembered.values()):
            if action.ended.is_set():
                self.delete(action.key)

    def publish(self, action: Action, phase: Any, *, keep: bool = True, **fields: Any) -> None:
        action.update = state_service_pb2.ActionUpdate(action_id=action.spec.action_id, phase=phase, **fields)
        if phase in ENDS:
            action.ended.set()
        run, name = action.key
        if keep:
            self._snapshots[run, action.spec.parent_action_name][name] = action.update
        for queue in self._watchers[run, action.spec.parent_action_name]:
            queue.put_nowait(action.update)

    def close(self) -> None:
        for action in self.history:
            if action.job:
                action.job.cancel()
            action.ended.set()
        for queues in self._watchers.values():
            for queue in queues:
                queue.put_nowait(None)

    def _recoverable(self, action: Action) -> Action | None:
        """The child of the same name that succeeded in the run which this run recovers.

        Upstream has only the protos for this, so it follows flyteidl2/task/run.proto and the SDK's cli/_rerun.py.
        """
        relation, (_, name) = action.run_spec.relation, action.key
        if relation.relation_type != run_pb2.RELATION_TYPE_RECOVER or not action.spec.parent_action_name:
            return None
        if name in action.run_spec.recover.force_rerun_actions:
            return None
        sources = [source for source in self.history if source.key == (relation.related_to.name, name)]
        return next((source for source in sources if source.update.phase in SUCCESSES), None)
