"""A tool's approval gate: what the approver is shown, and which arguments the decision lets through."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from .._codec import Json, jsonable
from .._digests import in_each_format
from .._flyte.sync import call_any
from .._run import approval
from .._run.approvers import Subject
from .._run.outcome import Outcome
from .._run.scope import current_call
from .._run.verdict import Ask
from .._text import logger
from .._values.sets import with_sorted_set
from .._values.shape import replaced
from .options import Predicate
from .signature import Signature


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gate:
    """Every call passes through its tool's gate, since an earlier attempt may have asked what today's code would not.

    Attributes:
        rule: The tool's `requires_approval`.
        subject: The tool as an approver sees it, without arguments.
    """

    rule: bool | Predicate
    subject: Subject
    signature: Signature
    params: Mapping[str, Any]

    def applies(self, *, flagged: bool = False) -> bool:
        return bool(self.rule) or flagged or approval.was_asked(current_call.get())

    async def flags(self, args: Json) -> bool:
        """Whether the tool's own rule wants a call with these valid arguments approved."""
        if isinstance(self.rule, bool):
            return self.rule
        return await _is_needed(self.rule, dataclasses.replace(self.subject, args=self._show(args)))

    async def decide(
        self, args: Json, *, number: int | None = None, flagged: bool = False, ask: Ask | None = None
    ) -> tuple[Json, Outcome | None]:
        """Return the arguments to run the tool with, and the denial if there is one.

        Args:
            args: The model's arguments, which are valid.
            number: Which invocation of the tool within the call this is. By default, the next.
            flagged: The SDK's own option wants this call approved.
            ask: The SDK's own approver.
        """
        name = self.subject.name
        covered = [[args, params] for params in in_each_format(lambda of: of(self.params))] if self.params else [args]
        use = approval.ToolUse.of(current_call.get(), name, covered, number)
        shown = self._show(args)
        if earlier := use.approval:
            shown = self._show(args := self._as_shown(args, earlier.request.args))
        subject = dataclasses.replace(self.subject, args=shown)
        needed = self.rule if isinstance(self.rule, bool) else functools.partial(_is_needed, self.rule, subject)
        verdict = await approval.decide(use, subject, needed=flagged or needed, ask=ask)
        return self._as_shown(args, shown), verdict.refusal(name)

    def _show(self, args: Json) -> Json:
        # The arguments are bound again each time, since showing an `Iterable` uses it up.
        bound = (dict(args) if self.signature.is_open else {}) | self.signature.bind(args)
        return jsonable(replaced(bound, with_sorted_set))

    def _as_shown(self, args: Json, shown: Json) -> Json:
        return _with_generated(args, self.signature.validate(args), shown)


def _with_generated(given: Json, value: object, shown: Json) -> Json:
    """Add to `given` the values that a `default_factory` made when it was shown, so that the call runs with those."""
    if isinstance(given, list) and isinstance(shown, list) and isinstance(value, list | tuple):
        return list(map(_with_generated, given, value, shown)) if len(given) == len(value) == len(shown) else given
    if not (isinstance(given, dict) and isinstance(shown, dict)):
        return given
    result = dict(given)
    for key, part, generated in _fields(value):
        if key in shown and given.get(key) is not None:
            result[key] = _with_generated(given[key], part, shown[key])
        elif key in shown and generated and jsonable(part) != shown[key]:
            result[key] = shown[key]
    return result


def _fields(value: object) -> Iterator[tuple[str, object, bool]]:
    """Each field's key in JSON, its value, and whether it has a `default_factory`."""
    if isinstance(value, pydantic.BaseModel):
        for name, info in type(value).model_fields.items():
            yield info.alias or name, getattr(value, name), info.default_factory is not None
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield field.name, getattr(value, field.name, None), field.default_factory is not dataclasses.MISSING
    elif isinstance(value, Mapping):
        yield from ((key, part, False) for key, part in value.items())


async def _is_needed(predicate: Predicate, subject: Subject) -> bool:
    try:
        return await call_any(predicate, copy.deepcopy(subject.args)) is not False
    except Exception:  # noqa: BLE001 - the gate fails closed
        logger.exception("The requires_approval predicate of `%s` failed, so the call needs approval.", subject.name)
        return True
