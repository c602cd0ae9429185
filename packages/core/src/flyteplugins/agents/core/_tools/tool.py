"""A tool, as an adapter sees it."""

import contextlib
import dataclasses
import functools
import inspect
import re
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Unpack

import flyte

from .._codec import Json, NotJsonError, digest, jsonable, to_json
from .._errors import ConfigError, ToolError
from .._flyte import references
from .._flyte.context import current_task
from .._flyte.private import AsyncFunctionTaskTemplate
from .._journal.task_records import Permit
from .._run import context_state, unsafe
from .._run.approvers import Subject
from .._run.fields import ids_digest
from .._run.lingering import in_thread
from .._run.options import RunOptions
from .._run.outcome import Outcome
from .._run.scope import CallScope, current_call
from .._run.verdict import Ask
from .._text import logger
from .agent_tool import adopted, is_agent_tool
from .body import Body, BodyError, class_path
from .child import FunctionTask
from .foreign import ForeignTask
from .gate import Gate
from .markers import CONTEXT, PARAM, Task
from .options import Predicate, ToolOptions, check_on_replay, unwrapped
from .resolver import as_tool_task, attach_tool_resolver
from .signature import Signature
from .task import LostChildError, run_task

_SAFE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class Tool:
    """A function, a callable object or a Flyte task, with the name and schema that a model is shown.

    Args:
        target: What to call. A wrapper made by core's `tool` stands for what it wraps, with its options.
        docstring: False to ignore the docstring, or its style ("google", "numpy", "sphinx") to skip detecting that.
        context_types: The SDK's run-context classes. A parameter of one is hidden, and filled by `invoke`.
        model_errors: The SDK's exceptions that are meant for the model. A task that raises one is not retried.
        options: See `ToolOptions`.
    """

    def __init__(
        self,
        target: Any,
        *,
        docstring: bool | str = True,
        context_types: tuple[type, ...] = (),
        model_errors: tuple[type[Exception], ...] = (),
        **options: Unpack[ToolOptions],
    ) -> None:
        target, given = unwrapped(target, options)
        self._target, schema = target, None
        if is_agent_tool(target):
            target, given, schema = adopted(target, given)
        self.task: FunctionTask | None = target if isinstance(target, AsyncFunctionTaskTemplate) else None
        self._foreign = ForeignTask(target) if ForeignTask.is_one(target) else None
        self._func = func = self._foreign.function if self._foreign else _function(target)
        self.name = _valid_name(given.get("name") or _default_name(func))
        self._signature = Signature(self.name, func, context_types, docstring)
        self.description: str = given.get("description", self._signature.description)
        self.parameters: dict[str, Json] = schema or self._signature.schema
        self._body = Body(self.name, func, frozenset(map(class_path, model_errors)))
        self._requires_approval: bool | Predicate = given.get("requires_approval", False)
        self._retry_safe: bool = given.get("retry_safe", True)
        self._on_replay: str | None = given.get("on_replay")
        self._params: Mapping[str, Any] = given.get("params", {})
        self._check_options()
        self._params = dict(self._params)
        self._fixed = {p.name: p.value(self._params) for p in self._signature.hidden if p.marker is PARAM}

    def _check_options(self) -> None:
        name, signature = self.name, self._signature
        if not (isinstance(rule := self._requires_approval, bool) or callable(rule)):
            raise ConfigError(f"requires_approval= takes a bool or a predicate on the arguments, not {rule!r}.")
        if not isinstance(self._retry_safe, bool):
            raise ConfigError(f"retry_safe= takes True or False, not {self._retry_safe!r}.")
        check_on_replay(self._on_replay)
        if self._on_replay == "rerun" and not self._retry_safe:
            raise ConfigError(
                f'`{name}` is not retry-safe, so it cannot have on_replay="rerun". Leave one of them out.'
            )
        if self._on_replay == "rerun" and (self.task or self._foreign):
            raise ConfigError(
                f'`{name}` is a task, which can load nothing into this process. Leave out on_replay="rerun", or make '
                "the tool a plain function."
            )
        if not isinstance(self._params, Mapping):
            raise ConfigError(f"params= takes a dict of values by the names of the Param parameters of `{name}`.")
        declared = [p.name for p in signature.hidden if p.marker is PARAM]
        if not signature.is_open and (unknown := [key for key in self._params if key not in declared]):
            has = f"Its Param parameters are {', '.join(declared)}." if declared else "Annotate it as Param[...]."
            raise ConfigError(f"params= gives {unknown[0]!r}, which is no Param of the tool `{name}`. {has}")
        if self.task and signature.context_parameters:
            raise ConfigError(
                f"The task `{name}` takes the SDK's context as `{signature.context_parameters[0]}`, which "
                "cannot travel to a task's process. Make the tool a plain function, or drop the parameter."
            )
        retries = source.retries if (source := self.task or self._foreign) else 0
        if not self._retry_safe and (retries if isinstance(retries, int) else retries.count):
            raise ConfigError(f"`{name}` is not retry-safe, but Flyte would retry its task. Remove its retries=.")

    @property
    def returns(self) -> Any:
        """The declared return type."""
        return self._signature.returns

    @property
    def _is_gated(self) -> bool:
        """Whether some calls need approval."""
        return bool(self._requires_approval)

    @property
    def _gate(self) -> Gate:
        subject = Subject(
            name=self.name, args=None, description=self.description, parameters=self.parameters, target=self._target
        )
        return Gate(rule=self._requires_approval, subject=subject, signature=self._signature, params=self._params)

    def expose(self, native: object) -> None:
        """Let a worker find this tool's task behind `native`, the SDK tool that takes its name in the module."""
        if self.task:
            attach_tool_resolver(self.task)
            vars(native)["__wrapped_task__"] = self.task

    def check(self, options: RunOptions) -> None:
        """Refuse a run whose `tool_context` does not fit this tool. Call it before the tool is offered to a model."""
        self._from_context(options)
        if (call := current_call.get()) and call.attempt:
            if not self._retry_safe:
                call.attempt.unsafe_tools.add(self.name)
            call.attempt.context.on_replay.setdefault(self.name, set()).add(self._on_replay)
            if self._params and (ids := ids_digest(self._params)):
                call.attempt.tool_params.setdefault(self.name, set()).add(ids)

    def _from_context(self, options: RunOptions | None) -> dict[str, Any]:
        context = (options and options.tool_context) or {}
        if self.task and self._signature.is_open:
            try:
                to_json([dict(context), self._params])
            except NotJsonError as error:
                raise ConfigError(
                    f"The task `{self.name}` takes a Task, so params= and tool_context= travel to it as JSON. "
                    f"A `{error}` cannot. Make the tool a plain function, or declare the values that it needs."
                ) from error
        return {p.name: p.value(context) for p in self._signature.hidden if p.marker is CONTEXT}

    def arguments(self, args: Json) -> dict[str, Any]:
        """The model's arguments as the function gets them. Raises `ToolError` if they do not fit."""
        inputs, call = self._signature.bind(args), current_call.get()
        return inputs if call is None else self._verified(inputs, args, call)

    def _verified(self, inputs: dict[str, Any], args: Json, call: CallScope | None) -> dict[str, Any]:
        named = [value for key, value in inputs.items() if args.get(key) is not None]
        references.verify(named, lambda: references.collect(self._params) | (call.known_references() if call else {}))
        return inputs

    async def needs_approval(self, args: Json) -> bool:
        """Whether `requires_approval` flags a call, for an SDK that pauses by itself. Invalid arguments need none."""
        if not self._is_gated:
            return False
        try:
            self.arguments(args)
        except ToolError:
            return False
        return await self._gate.flags(args)

    async def admit(self, args: Json, *, flagged: bool = False, ask: Ask | None = None) -> Outcome | None:
        """Get approval ahead of `invoke`, so that the wait is outside the SDK's time limit. Gives a denial, if any.

        `flagged` says that the SDK's own option wants this call approved. `ask` is as in `approve`.
        """
        if not self._gate.applies(flagged=flagged):
            return None
        try:
            self.arguments(args)
        except ToolError:  # `invoke` will say so, and nobody need be asked.
            return None
        return (await self._gate.decide(args, flagged=flagged, ask=ask))[1]

    async def invoke(
        self,
        args: Json,
        *,
        context: object = None,
        on_error: Callable[[Exception], Awaitable[str | None]] | None = None,
    ) -> Outcome:
        """Validate the model's arguments, get approval, and run the tool: as a child action if it is a task in one.

        Bad arguments and an exception from the body become a failed outcome, worded by `on_error` if it gives text.
        """
        call, use = current_call.get(), 0
        if call:  # Before any wait, so that uses which overlap each keep their own approval and key.
            call.totals.uses[self.name] = use = call.totals.uses[self.name] + 1
            context_state.note_on_replay(self.name, self._on_replay)
        try:
            inputs = self._verified(self._signature.bind(args), args, call)
            if (gate := self._gate).applies():
                approved, denial = await gate.decide(args, number=use)
                if denial:
                    return denial
                inputs = self._signature.bind(approved)
            return await self._run(use, args, inputs | dict.fromkeys(self._signature.context_parameters, context))
        except (ToolError, BodyError) as error:
            text, cause = str(error), error.cause if isinstance(error, BodyError) else error
        worded = await on_error(cause) if on_error else None
        return Outcome(value=text if worded is None else worded, failed=True)

    async def _run(self, use: int, args: Json, inputs: dict[str, Any]) -> Outcome:
        call, key = current_call.get(), uuid.uuid4().hex
        kwargs = inputs | self._fixed | self._from_context(call.options if call else None)
        whole = Task(key, args, self._params, (call and call.options.tool_context) or {})
        if call and call.address.path:
            path = call.address.key_path or call.address.path
            whole = dataclasses.replace(whole, id=digest([call.address.run_id, path, self.name, use], 32))
            if not self._retry_safe:
                return await self._act_once(call, use, jsonable(args), kwargs, whole)
            if settled := await unsafe.settled_earlier(call, use, self.name):
                return settled
        elif not (call or self._retry_safe):
            logger.warning("`%s` has retry_safe=False, but was called outside a run, so nothing guards it.", self.name)
        with call.activity.unstoppable() if call and not self._retry_safe else contextlib.nullcontext():
            return await self._execute(kwargs, whole)

    async def _act_once(self, call: CallScope, use: int, args: Json, kwargs: dict[str, Any], whole: Task) -> Outcome:
        on_cluster = bool((task := current_task()) and task.on_cluster)
        in_pod, is_lost = bool(self.task and on_cluster), False
        if self._foreign and on_cluster:
            logger.warning(
                "`%s` has retry_safe=False, but is a remote or container task. If its pod is lost, Flyte starts it "
                "again by itself, and that cannot be prevented from here. Make it a Python task of this deployment.",
                self.name,
            )
        while True:
            permit_or_outcome = await unsafe.begin(call, use, self.name, args, in_pod=in_pod, is_lost=is_lost)
            if isinstance(permit_or_outcome, Outcome):
                return permit_or_outcome
            with contextlib.suppress(LostChildError), call.activity.unstoppable():
                return await self._execute(kwargs, whole, permit_or_outcome)
            is_lost = True

    async def _execute(self, kwargs: dict[str, Any], whole: Task, permit: Permit | None = None) -> Outcome:
        if self._foreign:
            return await self._foreign.run(self.name, kwargs)
        with contextlib.nullcontext() if can_be_stopped(self) else in_thread():
            if self._child and flyte.ctx():
                return await run_task(self._body, self._child, kwargs, whole, permit)
            call = current_call.get()
            with call.activity.in_tool() if call and can_be_stopped(self) else contextlib.nullcontext():
                return await self._body.run(kwargs, whole)

    @functools.cached_property
    def _child(self) -> FunctionTask | None:
        return self.task and as_tool_task(self.task)


def function_of(tool: Tool) -> Callable[..., Any]:
    """The function that declares a tool's parameters."""
    return tool._func


def can_be_stopped(tool: Tool) -> bool:
    """Whether cancelling a call can end its work. A thread runs on."""
    task = current_task()
    return bool(tool._foreign or (tool.task and task and task.on_cluster)) or tool._body.hears_cancellation


def can_be_repeated(tool: Tool) -> bool:
    return tool._retry_safe and not tool._is_gated


def check_names(names: Iterable[str]) -> None:
    """Refuse an agent whose tools cannot be told apart."""
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"Two tools are called `{name}`. Rename one with tool(..., name=).")
        seen.add(name)


def _function(target: Any) -> Callable[..., Any]:
    if isinstance(target, AsyncFunctionTaskTemplate):
        return target.func  # type: ignore[no-any-return]
    if not callable(target):
        raise ConfigError(f"A tool is a function, a callable object or a Flyte task, not {target!r}.")
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise ConfigError(f"The tool `{target.__name__}` yields. Have it return its whole result.")
    return target  # type: ignore[no-any-return]


def _default_name(func: Callable[..., Any]) -> str:
    while isinstance(func, functools.partial) and not hasattr(func, "__name__"):
        func = func.func
    return getattr(func, "__name__", type(func).__name__)


def _valid_name(name: str) -> str:
    if not _SAFE_NAME.fullmatch(name):
        raise ConfigError(
            f"Providers refuse the tool name {name!r}. Pass tool(..., name=) with up to 64 letters, digits, `_` or "
            "`-`, starting with a letter or `_`."
        )
    return name
