"""Launches, inspects and aborts runs on a Flyte backend. `flyte.remote` is slow to import, so it waits for its use."""

import asyncio
import contextlib
import enum
import re
import uuid
from collections.abc import AsyncIterator, Mapping, MutableSequence
from dataclasses import dataclass
from typing import Any

import flyte
import flyte.errors

from .._errors import AgentError
from .private import scope_of_client

_SECONDS_TO_ANSWER = 60
_ROOT_ACTION = "a0"


class BackendError(AgentError):
    """The backend has refused a request, or has not answered it. The message is the end of a sentence."""


class Phase(enum.Enum):
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()
    ABORTED = enum.auto()


@dataclass(frozen=True, kw_only=True)
class FlyteRun:
    """The whole name of a run on the backend."""

    org: str
    project: str
    domain: str
    name: str

    @classmethod
    def new(cls, hint: str, *, beside: "FlyteRun | None" = None) -> "FlyteRun":
        """A new name in another run's project and domain, or else the client's. It is a DNS label of up to 30 bytes."""
        org, project, domain = scope_of_client()
        if beside:
            project, domain = beside.project, beside.domain
        words = re.sub(r"[^a-z0-9]+", "-", f"job-{hint}".lower())[:19].rstrip("-")
        return cls(org=org, project=project, domain=domain, name=f"{words}-{uuid.uuid4().hex[:10]}")

    def identifier(self) -> Any:
        from flyteidl2.common import identifier_pb2

        return identifier_pb2.RunIdentifier(**vars(self))


async def wrapped_task(name: str, run: FlyteRun, *, resolver: str, input: str) -> Any:
    """The latest deployed version of a task, changed so that `resolver` loads it and may put another in its place.

    The resolver's arguments are the task's own resolver and its arguments. The task that it returns takes one text,
    called `input`, and returns a text. The image, the code, the resources and the secrets stay as they were deployed.
    """
    import flyte.remote
    from flyteidl2.core import interface_pb2, types_pb2

    async with _asking():
        try:
            entity = flyte.remote.Task.get(name, run.project, run.domain, auto_version="latest")
            deployed = await entity.fetch.aio()
        except flyte.errors.RemoteTaskNotFoundError as error:
            where = f"project {run.project!r} and domain {run.domain!r}"
            raise BackendError(f"its task `{name}` is not deployed in {where}. Run `flyte deploy`.") from error
    template = deployed.pb2.spec.task_template
    arguments = _arguments(template)
    if "--resolver" not in arguments:
        raise BackendError(f"its task `{name}` was not deployed from a file. Deploy it from one, not from a notebook.")
    at = arguments.index("--resolver") + 1
    arguments.insert(at, resolver)
    _set_arguments(template, arguments)
    text = interface_pb2.Variable(type=types_pb2.LiteralType(simple=types_pb2.SimpleType.STRING))
    template.ClearField("interface")
    template.interface.inputs.variables.add(key=input, value=text)
    template.interface.outputs.variables.add(key="o0", value=text)
    template.metadata.discoverable = template.metadata.cache_serializable = False
    deployed.pb2.spec.ClearField("default_inputs")
    return type(deployed)(deployed.pb2, overridden=True)


def _in_pod_template(template: Any) -> Any:
    """The arguments of the container that runs Flyte's entry point, for a task with a pod template."""
    containers = dict(template.k8s_pod.pod_spec.items()).get("containers", ())
    return next((one["args"] for one in containers if "args" in one and "--resolver" in list(one["args"])), None)


def _arguments(template: Any) -> list[str]:
    return list(template.container.args or _in_pod_template(template) or ())


def _set_arguments(template: Any, arguments: list[str]) -> None:
    stored: MutableSequence[str] = template.container.args or _in_pod_template(template)
    while len(stored):
        del stored[-1]
    stored.extend(arguments)


async def create(run: FlyteRun, task: Any, inputs: Mapping[str, str], environment: dict[str, str]) -> None:
    """Start a run, unless one has its name already. Its children get `environment` too."""
    async with _asking():
        place: dict[str, Any] = {"name": run.name, "project": run.project, "domain": run.domain}
        try:
            await flyte.with_runcontext(mode="remote", env_vars=environment, **place).run.aio(task, **inputs)
        except flyte.errors.RuntimeUserError as error:
            if error.code != "RunAlreadyExistsError":
                raise


async def status(run: FlyteRun) -> tuple[Phase | None, str]:
    """A run's phase, or `None` if the backend does not know it, and the backend's words for how it has ended."""
    from connectrpc.code import Code
    from connectrpc.errors import ConnectError
    from flyte.models import ActionPhase
    from flyte.remote import RunDetails

    async with _asking():
        try:
            root = (await RunDetails.get_details.aio(run.identifier())).action_details
        except ConnectError as error:
            if error.code == Code.NOT_FOUND:
                return None, ""
            raise
    if not root.done():
        return Phase.QUEUED if root.phase == ActionPhase.QUEUED else Phase.RUNNING, ""
    words = ": ".join(filter(None, [root.phase.value, root.pb2.error_info.message or root.pb2.abort_info.reason]))
    return Phase.ABORTED if root.phase == ActionPhase.ABORTED else Phase.ENDED, words


async def abort(run: FlyteRun, reason: str) -> None:
    """Abort a run and its children, if the backend knows it."""
    from flyte.remote import Run
    from flyteidl2.workflow import run_definition_pb2

    root = run_definition_pb2.Action(id={"run": run.identifier(), "name": _ROOT_ACTION})
    async with _asking():
        await Run(run_definition_pb2.Run(action=root)).abort.aio(reason)


@contextlib.asynccontextmanager
async def _asking() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_SECONDS_TO_ANSWER):
            yield
    except BackendError:
        raise
    except TimeoutError as error:
        raise BackendError(f"the backend did not answer within {_SECONDS_TO_ANSWER} seconds.") from error
    except Exception as error:  # Flyte's client raises its own errors, and those of its transport and its sign-in.
        raise BackendError(f"the request failed with {type(error).__name__}: {str(error).rstrip('.')}.") from error
