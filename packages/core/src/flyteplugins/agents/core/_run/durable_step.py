"""Any awaitable as a recorded step."""

from collections.abc import Awaitable, Callable
from typing import Any

import pydantic

from .._codec import NotJsonError, digest
from .._codec import dumps as json_text
from .._errors import UnstorableResultError
from .._flyte.trace import traced
from .._records.entries import Value
from .._records.paths import VALUE
from .._text import logger, printable
from .._values.packed import is_packed, pack, unpack, without_types
from .._values.shape import excluded_fields, whole_shape
from .files import changing_files
from .identity import Caller
from .notices import warn_step_unstored
from .scope import current_call, within_step
from .single import single_step
from .step import Step, run_step


def _unchanged(value: Any) -> Any:
    return value


async def durable_step(
    request_key: str,
    run: Callable[[], Awaitable[Any]],
    name: str = "durable_step",
    dumps: Callable[[Any], str] = _unchanged,
    loads: Callable[[str], Any] = _unchanged,
) -> Any:
    """Await `run()` once, however often the task or tool around it is retried.

    An exception is not recorded. Outside a task and a recorded run, nothing is stored, and a warning says so.

    Args:
        request_key: With `name` and the number of such steps before it, this is how a retry finds the step.
        run: Does the work.
        name: What the Flyte UI and `flyte agents show` call the step.
        dumps: Turns the result into what is stored. By default, its JSON form is stored, so a model or a dataclass
            comes back as a dict. A secret in it is not stored, and only the first attempt can read it.
        loads: Turns that back into a result. It is called the first time too. With
            `loads=Order.model_validate`, an `Order` comes back equal: of the same subclass, and with every field.

    Raises:
        UnstorableResultError: The result has no JSON form.

    Example:
        ```py
        invoice = await durable_step(f"invoice-{order}", lambda: billing.create_invoice(order))
        ```
    """
    caller = Caller(name=name, input_digests=[digest(["step", request_key], 20)])
    unrecorded: list[Any] = []  # The result, where the record may lack a part of it.

    async def record() -> Value:
        async with changing_files(step.attempt, VALUE, 0):
            with within_step(step.attempt):
                result = dumps(await run())
        try:
            shape = result if _is_own_model(result, loads) else _json_of(name, result)
            packed = pack(shape, f"the result of the step `{name}`")
        except NotJsonError as error:
            raise UnstorableResultError(
                f"The step `{name}` returned a `{error}`, which cannot be stored. Pass dumps= and loads=."
            ) from error
        entry = await step.finish(packed)
        if is_packed(entry.value):
            unrecorded.append(shape)
        return entry

    async def execute(_: int) -> Value:
        if step.attempt.journal is None:
            if not current_call.get():  # A run that is not stored has given its own warning.
                warn_step_unstored(name)
            unrecorded.append(dumps(await run()))
            return Value()
        with step.attempt.activity.unstoppable():
            async with step.attempting():
                if step.attempt.is_in_job:  # A job calls a task once by making it a step, and a trace can call none.
                    return await record()
                return await traced(name, f"{request_key[:256]} ({step.attempt.run_id})", record, _show)

    async with single_step(caller) as step:
        entry, _ = await run_step(step.attempt, Step(path=VALUE, action=f"the step `{name}`", execute=execute))
    result = unrecorded[0] if unrecorded else unpack(entry.value)
    return result if _is_own_model(result, loads) else loads(result)


def _is_own_model(result: object, loads: Callable[[str], Any]) -> bool:
    """Whether `loads` is the `model_validate` of the result's class, which asks for the model and not its JSON."""
    cls = getattr(loads, "__self__", None)
    is_model = isinstance(cls, type) and issubclass(cls, pydantic.BaseModel) and isinstance(result, cls)
    return is_model and loads.__name__ == "model_validate"


def _json_of(name: str, result: object) -> object:
    if excluded := excluded_fields(result):
        logger.warning(
            "%s To get a model back whole, pass its model_validate as loads=.",
            printable(f"The step `{name}` gives its result as JSON, which lacks `{'`, `'.join(excluded)}`."),
        )
    return whole_shape(result)


def _show(entry: Value) -> str:
    value = without_types(entry.value)
    return value if isinstance(value, str) else json_text(value)
