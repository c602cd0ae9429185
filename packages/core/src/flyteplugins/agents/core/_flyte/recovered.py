"""Finds the Flyte run that `flyte rerun --recover` goes on from. The new run has another name, and other folders."""

import functools
from dataclasses import dataclass

import flyte.errors

from .._errors import JournalError
from .._text import logger


@dataclass(frozen=True)
class _Recovery:
    """A run recovers `source`, except for the `forced` actions, which start afresh."""

    source: str
    forced: frozenset[str]


def first_run(name: str, *, action: str | None = None) -> str:
    """The first run of a chain of recoveries that ends with this one, or the last in which `action` began anew."""
    seen = {name}
    while (recovery := _recovery_of(name)) and action not in recovery.forced and recovery.source not in seen:
        seen.add(name := recovery.source)
    return name


@functools.lru_cache(maxsize=64)
def _recovery_of(name: str) -> _Recovery | None:
    from connectrpc.code import Code
    from connectrpc.errors import ConnectError
    from flyte.remote import RunDetails
    from flyteidl2.common.run_pb2 import RELATION_TYPE_RECOVER

    try:
        spec = RunDetails.get(name).pb2.run_spec
    except flyte.errors.InitializationError:
        return None
    except ConnectError as error:
        problem = f"Flyte did not say whether its run {name!r} recovers another ({error.code.value}: {error.message})."
        if error.code in (Code.PERMISSION_DENIED, Code.UNAUTHENTICATED):
            logger.warning("%s If it does, an agent without run_id= starts afresh.", problem)
        elif error.code not in (Code.UNIMPLEMENTED, Code.NOT_FOUND):
            raise JournalError(f"{problem} Its agents' records cannot be found without that. Retry it.") from error
        return None
    if spec.relation.relation_type != RELATION_TYPE_RECOVER:
        return None
    return _Recovery(spec.relation.related_to.name, frozenset(spec.recover.force_rerun_actions))
