"""What a step calls, as digests that a retry compares with the record."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from .._codec import Json, digest
from .._run.context import using
from .._run.fields import Fields, differences, field_digests, ids_digest, object_ids_digest

_CORE = __name__.partition("._pipeline")[0]
_COMPARISONS = ("COMPARE_OP", "CONTAINS_OP", "IS_OP")


@dataclass(frozen=True, kw_only=True)
class Target:
    """Digests of a step's functions.

    Attributes:
        name: Their modules and names. A lambda has no name, so the names and constants that it uses count.
        code: What they do, which stays the same when they move to another module.
        arguments: What the pipeline's author has fixed: a step's keywords, a tool's `params`, a partial's arguments.
        captured: The ids in their closures and their objects, which usually identify a user or a tenant.
        context: The fields of an agent's `deps=` or `context=`.
        steps: For a pipeline, the targets of its steps.
    """

    name: str
    code: str
    arguments: str
    captured: str
    context: Fields = field(default_factory=dict)
    steps: tuple["Target", ...] = ()

    @classmethod
    def from_json(cls, value: Json) -> "Target":
        return cls(**value | {"steps": tuple(map(cls.from_json, value["steps"]))})

    @classmethod
    def of(cls, function: object, *, arguments: object = None, context: Mapping[str, object] | None = None) -> "Target":
        names: list[object] = []
        code: list[object] = []
        fixed, captured = [_fields(arguments)], list[object]()
        fields: Fields = {}
        for keyword, value in (context or {}).items():
            with using(keyword, value) as digests:
                fields |= {} if value is None else digests
        for part in _parts(function):
            if isinstance(part, functools.partial):
                fixed.append(_fields([part.args, part.keywords]))
            elif inspect.isfunction(part):
                name = part.__qualname__.rpartition("<locals>.")[2]
                names.append(_names_and_constants(part.__code__) if name == "<lambda>" else [part.__module__, name])
                code.append([_names_and_constants(part.__code__), part.__code__.co_code.hex()])
                captured.append(ids_digest(_captured(part)))
            else:
                kind = part if isinstance(part, type) or inspect.isbuiltin(part) else type(part)
                names.append(kind.__name__)
                code.append(kind.__name__)
                captured.append(None if kind is part else object_ids_digest(part))
        return cls(
            name=digest(names), code=digest(code), arguments=digest(fixed), captured=digest(captured), context=fields
        )

    def difference(self, other: "Target", *, by_captured: bool) -> str | None:
        """Why the two targets cannot share a result, as the end of the sentence "It was recorded with ..."."""
        if self.name != other.name and self.code != other.code:
            return "another function"
        if self.arguments != other.arguments:
            return "other fixed arguments"
        if by_captured and (self.captured != other.captured or differences(self.context, other.context)):
            return "other values in its closure, its object or its deps="
        if _unmatched(self.steps, other.steps, by_captured) and _unmatched(other.steps, self.steps, by_captured):
            return "another pipeline"  # One that has only gained or lost steps is the same.
        return None


def _unmatched(steps: Sequence[Target], others: Sequence[Target], by_captured: bool) -> bool:
    return any(all(step.difference(other, by_captured=by_captured) for other in others) for step in steps)


def _fields(value: object) -> dict[str, str]:
    return field_digests("", value)


def _parts(value: Any) -> Iterator[object]:
    """The user's functions, objects and partials that a callable is made of."""
    if isinstance(value, functools.partial):
        yield value
        yield from _parts(value.func)
    elif inspect.ismethod(value):
        yield from (value.__self__, value.__func__)
    elif inspect.isfunction(value) and hasattr(value, "__wrapped__"):
        yield from _parts(value.__wrapped__)
    elif inspect.isfunction(value) and (value.__module__ or "").startswith(f"{_CORE}._"):
        for held in _closure(value).values():  # A transform's factory keeps the user's functions there.
            yield from (
                part for one in (held.values() if isinstance(held, Mapping) else [held]) for part in _parts(one)
            )
    elif callable(value):
        yield value


def _closure(function: Callable[..., Any]) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            continue
    return found


def _captured(function: Callable[..., Any]) -> dict[str, object]:
    """The values that a function has from where it was made, except for counters that it keeps."""
    counters = {step.argval for step in dis.get_instructions(function) if step.opname == "STORE_DEREF"}
    values = _closure(function)
    if "<locals>" in function.__qualname__ or function.__name__ == "<lambda>":  # As in `lambda state, who=who: ...`.
        values |= {name: p.default for name, p in inspect.signature(function).parameters.items()}
    return {name: value for name, value in values.items() if name not in counters}


def _names_and_constants(code: CodeType) -> list[object]:
    constants = [_names_and_constants(part) if isinstance(part, CodeType) else part for part in code.co_consts]
    operators = [step.argval for step in dis.get_instructions(code) if step.opname in _COMPARISONS]
    return [code.co_names, code.co_freevars, operators, [part for part in constants if part is not None]]
