"""A stand-in for a Flyte backend, for tests: its actions service on loopback, and Flyte's real worker as processes."""

import asyncio
import contextlib
import socket
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flyte.storage
import uvicorn
from flyte._internal.runtime import convert, io
from flyte._internal.runtime.task_serde import translate_task_to_wire
from flyte.models import SerializationContext
from flyteidl2.actions import actions_service_pb2 as service
from flyteidl2.actions.actions_service_connect import ActionsService, ActionsServiceASGIApplication
from flyteidl2.common import identifier_pb2, phase_pb2
from flyteidl2.core import execution_pb2, literals_pb2
from flyteidl2.workflow import run_definition_pb2, state_service_pb2

SCOPE: dict[str, Any] = {"org": "acme", "project": "shop", "domain": "test"}
ROOT_ACTION = "a0"


class RunFailedError(Exception):
    """A run's root task has used up its retries."""


@dataclass
class Action:
    """A task or a condition. `workers` has a process for each attempt so far."""

    spec: Any
    update: Any = None
    job: asyncio.Task[None] | None = None
    workers: list[asyncio.subprocess.Process] = field(default_factory=list)
    lost: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self) -> str:
        """A condition's name, or a task's without its environment."""
        return str(self.spec.condition.name or self.spec.task.spec.task_template.id.name.rpartition(".")[2])


class Backend(ActionsService):  # type: ignore[misc]
    """Workers start in `folder` with just `environment`, and keep their data under `store`.

    With `keeps_traces`, a restarted task is told of the traces that it recorded, as some backends do and others do not.
    While `may_retry` is clear, a failed task's next attempt waits.
    """

    def __init__(self, store: str, folder: Path, environment: Mapping[str, str], *, keeps_traces: bool = True) -> None:
        self.store = store
        self.keeps_traces = keeps_traces
        self.may_retry = asyncio.Event()
        self.may_retry.set()
        self.traces: list[Any] = []
        self._folder = folder
        self._environment = environment
        self._endpoint = ""
        self._actions: dict[tuple[str, str], Action] = {}
        self._snapshots = defaultdict[tuple[str, str], dict[str, Any]](dict)
        self._watchers = defaultdict[tuple[str, str], list[asyncio.Queue[Any]]](list)

    def actions(self, name: str) -> list[Action]:
        """The actions whose names start so, oldest first."""
        return [action for action in list(self._actions.values()) if action.name.startswith(name)]

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator["Backend"]:
        config = uvicorn.Config(ActionsServiceASGIApplication(self), log_config=None, lifespan="off", ws="none")
        server = uvicorn.Server(config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._endpoint = f"127.0.0.1:{listener.getsockname()[1]}"
            running = asyncio.create_task(server.serve([listener]))
            try:
                yield self
            finally:
                for action in self._actions.values():
                    if action.job:
                        action.job.cancel()
                    for worker in action.workers:
                        with contextlib.suppress(ProcessLookupError):
                            worker.kill()
                        await worker.wait()
                for queue in [queue for queues in self._watchers.values() for queue in queues]:
                    queue.put_nowait(None)
                server.should_exit = True
                await running

    async def run(self, task: Any, name: str, **inputs: Any) -> Any:
        """Run a task as the root of a Flyte run, and give its output."""
        base = f"{self.store}/{name}"
        if "://" not in base:
            Path(base, ROOT_ACTION).mkdir(parents=True)  # noqa: ASYNC240
        literals = await convert.convert_from_native_to_inputs(task.native_interface, **inputs)
        await io.upload_inputs(literals, input_uri := f"{base}/{ROOT_ACTION}/inputs.pb")
        run = identifier_pb2.RunIdentifier(name=name, **SCOPE)
        spec = service.Action(
            action_id=identifier_pb2.ActionIdentifier(name=ROOT_ACTION, run=run),
            input_uri=input_uri,
            run_output_base=base,
            task=run_definition_pb2.TaskAction(spec=self.deployed(task)),
        )
        await self.enqueue(service.EnqueueRequest(action=spec))
        root = self._actions[name, ROOT_ACTION]
        assert root.job is not None
        await root.job
        if root.update.phase != phase_pb2.ACTION_PHASE_SUCCEEDED:
            raise RunFailedError(f"{root.update.error.code}: {root.update.error.message}")
        outputs = await io.load_outputs(io.outputs_path(root.update.output_uri))
        return await convert.convert_outputs_to_native(task.native_interface, outputs)

    def deployed(self, task: Any) -> Any:
        return translate_task_to_wire(task, SerializationContext(version="v1", root_dir=self._folder, **SCOPE))

    def answer(self, condition: Action, value: bool) -> None:
        literal = literals_pb2.Literal(scalar=literals_pb2.Scalar(primitive=literals_pb2.Primitive(boolean=value)))
        self._publish(condition.spec, phase_pb2.ACTION_PHASE_SUCCEEDED, value=literal)

    # The service

    async def enqueue(self, request: Any, ctx: object = None) -> Any:
        spec = request.action
        key = spec.action_id.run.name, spec.action_id.name
        if spec.HasField("trace"):
            self.traces.append(spec.trace)
            self._publish(spec, spec.trace.phase, keep=self.keeps_traces, output_uri=spec.trace.outputs.output_uri)
        elif key not in self._actions:
            action = self._actions[key] = Action(spec)
            self._publish(spec, phase_pb2.ACTION_PHASE_RUNNING)
            if spec.HasField("task"):
                action.job = asyncio.create_task(self._execute(action))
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
        """As when a pod is deleted, the worker gets SIGTERM."""
        action = self._actions[request.action_id.run.name, request.action_id.name]
        if action.job:
            action.job.cancel()
        for worker in action.workers:
            with contextlib.suppress(ProcessLookupError):
                worker.terminate()
        self._publish(action.spec, phase_pb2.ACTION_PHASE_ABORTED)
        return service.AbortResponse()

    def _publish(self, spec: Any, phase: Any, *, keep: bool = True, **fields: Any) -> None:
        update = state_service_pb2.ActionUpdate(action_id=spec.action_id, phase=phase, **fields)
        run, name = spec.action_id.run.name, spec.action_id.name
        if action := self._actions.get((run, name)):
            action.update = update
        if keep:
            self._snapshots[run, spec.parent_action_name][name] = update
        for queue in self._watchers[run, spec.parent_action_name]:
            queue.put_nowait(update)

    # Workers

    async def _execute(self, action: Action) -> None:
        spec = action.spec
        for attempt in range(spec.task.spec.task_template.metadata.retries.retries + 1):
            if attempt:
                await self.may_retry.wait()
            output = f"{spec.run_output_base}/{spec.action_id.name}/{attempt + 1}"
            error, recoverable = await self._attempt(action, attempt, output)
            if error is None:
                self._publish(spec, phase_pb2.ACTION_PHASE_SUCCEEDED, output_uri=output)
                return
            if not recoverable:
                break
        self._publish(spec, phase_pb2.ACTION_PHASE_FAILED, error=error)

    async def _attempt(self, action: Action, attempt: int, output: str) -> tuple[Any, bool]:
        """The attempt's error, if any, and whether a retry may follow. Setting `lost` gives up on a live worker."""
        worker = await self._start(action.spec, attempt, output)
        action.workers.append(worker)
        action.lost.clear()
        ends = [asyncio.ensure_future(worker.wait()), asyncio.ensure_future(action.lost.wait())]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for end in ends:
                end.cancel()
        if await flyte.storage.exists(path := f"{output}/error.pb"):  # A worker whose task raised exits with 0.
            content = b"".join([chunk async for chunk in flyte.storage.get_stream(path)])
            found = execution_pb2.ErrorDocument.FromString(content).error
            error = execution_pb2.ExecutionError(code=found.code, message=found.message, kind=found.origin)
            return error, found.kind != execution_pb2.ContainerError.NON_RECOVERABLE
        if worker.returncode == 0:
            return None, False
        message = f"The worker ended with {worker.returncode}."
        return execution_pb2.ExecutionError(code="Error", message=message, kind=execution_pb2.ExecutionError.USER), True

    async def _start(self, spec: Any, attempt: int, output: str) -> asyncio.subprocess.Process:
        container, action = spec.task.spec.task_template.container, spec.action_id
        filled = {
            "{{.input}}": spec.input_uri,
            "{{.outputPrefix}}": output,
            "{{.rawOutputDataPrefix}}": f"{output}/raw",
            "{{.checkpointOutputPrefix}}": f"{output}/checkpoint",
            "{{.prevCheckpointPrefix}}": "",
            "{{.runName}}": action.run.name,
            "{{.actionName}}": action.name,
        }
        environment = {
            **{variable.key: variable.value for variable in container.env},
            **self._environment,
            "FLYTE_ATTEMPT_NUMBER": str(attempt),
            "FLYTE_INTERNAL_EXECUTION_PROJECT": action.run.project,
            "FLYTE_INTERNAL_EXECUTION_DOMAIN": action.run.domain,
            "FSSPEC_FILE": '{"auto_mkdir": true}',
            "_U_EP_OVERRIDE": self._endpoint,
            "_U_INSECURE": "1",
            "_U_ORG_NAME": action.run.org,
            "_U_RUN_BASE": spec.run_output_base,
            "_U_USE_ACTIONS": "1",
        }
        with (self._folder / f"{action.run.name}-{action.name}-{attempt}.log").open("wb") as log:
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "flyte._bin.runtime", *(filled.get(arg, arg) for arg in container.args)),
                cwd=self._folder,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
