"""Tasks whose code we cannot wrap: a deployed one, or a container."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import flyte
import flyte.errors

from .._errors import ConfigError
from .._flyte.private import AsyncFunctionTaskTemplate, TaskTemplate
from .._run.outcome import Outcome
from .._run.scope import current_call
from .body import BodyError, outcome_of
from .task import fault_from

# Such a task cannot mark its body's exception. Flyte gives the exception's class as the code; a lost pod has others.
_RAISED = re.compile(r"(.*\|)?(?!UnknownError|SystemError)[A-Z]\w*(Error|Exception)")


class ForeignTask:
    """Runs such a task.

    Attributes:
        function: Has the task's signature, and is never called.
        for_python: As for `Body`.
    """

    def __init__(self, target: Any) -> None:
        if isinstance(target, TaskTemplate):
            self._call, interface, about, self.retries = target.aio, target.interface, "", target.retries
        else:
            details = _fetched(target)
            spec = details.pb2.spec
            self._call, interface, self.retries = (
                details,
                details.interface,
                spec.task_template.metadata.retries.retries,
            )
            about = spec.documentation.short_description
        self.for_python = False
        self._name = target.name
        self._optional = {
            key for key, (_, default) in interface.inputs.items() if default is not inspect.Parameter.empty
        }
        hints = {key: hint | None if key in self._optional else hint for key, (hint, _) in interface.inputs.items()}

        def function() -> None: ...

        parameters = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in hints]
        vars(function)["__signature__"], function.__annotations__ = inspect.Signature(parameters), hints
        function.__name__, function.__doc__ = re.split(r"[./]", target.name)[-1], about
        self.function = function

    @staticmethod
    def is_one(target: object) -> bool:
        if isinstance(target, TaskTemplate):
            return not isinstance(target, AsyncFunctionTaskTemplate)
        return type(target).__name__ == "LazyEntity"  # By name, since importing `flyte.remote` is slow.

    async def run(self, name: str, kwargs: Mapping[str, Any]) -> Outcome:
        call = current_call.get()
        given = {key: value for key, value in kwargs.items() if value is not None or key not in self._optional}
        try:
            with flyte.group(call.address.group if call else name):
                result = await self._call(**given)
        except flyte.errors.RemoteTaskUsageError as error:
            raise ConfigError(f"The remote task {self._name} runs only from a task on a cluster. ({error})") from error
        except flyte.errors.BaseRuntimeError as error:
            if type(error) in (flyte.errors.RuntimeUserError, flyte.errors.CustomError) and _RAISED.fullmatch(
                error.code
            ):
                raise BodyError(f"{error.code}: {error}", error, deliberate=False) from error
            raise fault_from(name, error, call) from error
        return outcome_of(name, result, for_python=self.for_python)


def _fetched(entity: Any) -> Any:
    try:
        return entity.fetch()
    except flyte.errors.InitializationError as error:
        raise ConfigError(
            f"The remote task {entity.name} cannot be looked up before Flyte is connected. Make the tool inside the "
            "task that runs the agent, or pass the remote task in tools= as it is."
        ) from error
