"""How the stand-in backend runs a task in pods, and what it does when one fails. Paths are in flyteorg/flyte."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from cluster import objects
from cluster.pods import Pod, Pods
from flyteidl2.common import phase_pb2
from flyteidl2.core.execution_pb2 import ContainerError, ErrorDocument, ExecutionError

SUCCESSES = {phase_pb2.ACTION_PHASE_SUCCEEDED, phase_pb2.ACTION_PHASE_RECOVERED}
ENDS = {*SUCCESSES, phase_pb2.ACTION_PHASE_FAILED, phase_pb2.ACTION_PHASE_ABORTED}


@dataclass(eq=False)
class Action:
    """A task or a condition. Setting `lost` makes the backend give up on a pod that is still alive."""

    spec: Any
    run_spec: Any
    update: Any = None
    attempt: int = 0
    job: asyncio.Task[None] | None = None
    pods: list[Pod] = field(default_factory=list)
    lost: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self) -> str:
        """A condition's name, or a task's without its environment."""
        return str(self.spec.condition.name or self.spec.task.spec.task_template.id.name.rpartition(".")[2])

    @property
    def key(self) -> tuple[str, str]:
        return self.spec.action_id.run.name, self.spec.action_id.name

    @property
    def workers(self) -> list[asyncio.subprocess.Process]:
        return [pod.process for pod in self.pods]

    @property
    def output_prefix(self) -> str:
        """executor/pkg/plugin/task_exec_context.go: one for each attempt, with a shard after the bucket's name."""
        base = urlsplit(self.spec.run_output_base.rstrip("/"))
        shard = "/" + hashlib.sha256(repr(self.key).encode()).hexdigest()[:2] if base.scheme else ""
        return str(base._replace(path=f"{shard}{base.path}/{self.spec.action_id.name}/{self.attempt + 1}").geturl())


class Executor:
    """Runs tasks. Tests may change these attributes at any time.

    Attributes:
        may_retry: While it is clear, a failed task's next pod waits.
        max_roots: How many root tasks may run at once. The others stay queued.
        max_restarts: How many system failures a task survives. Upstream allows three in a row, but it resets the
            count whenever a new pod is queued (executor/pkg/controller/taskaction_controller.go), so it restarts lost
            pods without end. This limit keeps a broken test from hanging.
    """

    def __init__(self, pods: Pods, variables: Mapping[str, str], publish: Callable[..., None]) -> None:
        self.may_retry = asyncio.Event()
        self.may_retry.set()
        self.max_roots: int | None = None
        self.max_restarts = 4
        self._pods = pods
        self._variables = variables
        self._publish = publish
        self._roots: set[Action] = set()
        self._cache: dict[str, str] = {}

    async def execute(self, action: Action) -> None:
        # executor/pkg/controller/taskaction_cache.go: whatever a cacheable task returns is served to later runs.
        task = action.spec.task
        key = task.cache_key.value if task.spec.task_template.metadata.discoverable else ""
        if key in self._cache:
            self._publish(action, phase_pb2.ACTION_PHASE_SUCCEEDED, output_uri=self._cache[key])
            return
        if not action.spec.parent_action_name:
            while self.max_roots is not None and len(self._roots) >= self.max_roots:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            self._roots.add(action)
        try:
            self._publish(action, phase_pb2.ACTION_PHASE_RUNNING)
            error = await self._run_with_retries(action)
        finally:
            self._roots.discard(action)
        if error is not None:
            self._publish(action, phase_pb2.ACTION_PHASE_FAILED, error=error)
            return
        if key:
            self._cache[key] = action.output_prefix
        self._publish(action, phase_pb2.ACTION_PHASE_SUCCEEDED, output_uri=action.output_prefix)

    async def _run_with_retries(self, action: Action) -> Any:
        """executor/pkg/controller/taskaction_controller.go: only a user's failure uses up one of the task's retries.

        After a system failure the task starts again with the same attempt number and the same output prefix.
        """
        restarts = 0
        while True:
            error, recoverable = await self._run_pod(action)
            if not recoverable:
                return error
            if error.kind == ExecutionError.SYSTEM:
                if (restarts := restarts + 1) > self.max_restarts:
                    return ExecutionError(code="MaxSystemFailuresExceeded", message=error.message, kind=error.kind)
            elif action.attempt < action.spec.task.spec.task_template.metadata.retries.retries:
                action.attempt += 1
            else:
                return error
            await self.may_retry.wait()

    async def _run_pod(self, action: Action) -> tuple[Any, bool]:
        """The pod's error, if any, and whether another pod may follow."""
        action.lost.clear()
        action.pods.append(pod := await self._start(action))
        ends = [asyncio.ensure_future(pod.process.wait()), asyncio.ensure_future(action.lost.wait())]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for end in ends:
                end.cancel()
        # executor/pkg/plugin/k8s/plugin_manager.go: a pod that is gone or being deleted is a system failure.
        if pod.evicted or pod.process.returncode is None:
            message = "The pod was deleted."
            return ExecutionError(code="ResourceDeletedExternally", message=message, kind=ExecutionError.SYSTEM), True
        # flyteplugins/go/tasks/pluginmachinery/flytek8s/pod_helper.go (DemystifyFailure): running out of memory is
        # the user's failure. SIGKILL, exit code 137 and any exit for which the pod gives no reason are the system's.
        if pod.process.returncode:
            code, kind = ("OOMKilled", "USER") if pod.out_of_memory else ("Interrupted", "SYSTEM")
            return ExecutionError(code=code, message=f"The pod ended with {pod.process.returncode}.", kind=kind), True
        # plugin_manager.go: a worker whose task raised exits with 0 and leaves error.pb, which says whose failure it
        # is. Nothing deletes that file, so an earlier pod with the same attempt number may have written it.
        if (content := await objects.read(f"{action.output_prefix}/error.pb")) is None:
            return None, False
        found = ErrorDocument.FromString(content).error
        error = ExecutionError(code=found.code, message=found.message, kind=found.origin)
        return error, found.kind == ContainerError.RECOVERABLE

    async def _start(self, action: Action) -> Pod:
        spec, (run, name) = action.spec, action.key
        container = spec.task.spec.task_template.container
        filled = {
            "{{.input}}": spec.input_uri.removesuffix("/inputs.pb") + "/inputs.pb",
            "{{.outputPrefix}}": action.output_prefix,
            "{{.rawOutputDataPrefix}}": action.output_prefix,
            "{{.checkpointOutputPrefix}}": f"{action.output_prefix}/_flytecheckpoints",
            "{{.prevCheckpointPrefix}}": "",
            "{{.runName}}": run,
            "{{.actionName}}": name,
            "{{.runStartTime}}": action.run_spec.run_start_time.ToJsonString(),
        }
        # executor/pkg/plugin/task_exec_metadata.go. In actions/k8s/client.go, children inherit the run's variables.
        variables = {
            **{variable.key: variable.value for variable in (*container.env, *action.run_spec.envs.values)},
            **self._variables,
            "ACTION_NAME": name,
            "FLYTE_ATTEMPT_NUMBER": str(action.attempt),
            "RUN_NAME": run,
            "_U_RUN_BASE": spec.run_output_base,
            "_U_USE_ACTIONS": "1",
        }
        arguments = ["-m", "flyte._bin.runtime", *(filled.get(argument, argument) for argument in container.args)]
        return await self._pods.start(f"{run}-{name}", arguments, variables)
