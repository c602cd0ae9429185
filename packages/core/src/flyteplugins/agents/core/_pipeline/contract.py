"""Checks, before a pipeline runs, that every key it reads is written by something earlier."""

from collections.abc import Iterable

from .._errors import ConfigError
from .change import APP, USER, State
from .nodes import Both, Chain, Keys, Leaf, Node, Switch, union
from .step import Step


def check(pipeline: Node, state: State) -> None:
    """Raise `ConfigError` if the pipeline reads a key that is neither in `state` nor written earlier."""
    problems: list[str] = []
    _walk(pipeline, frozenset(state), problems)
    if problems:
        raise ConfigError(
            f"The pipeline reads keys that nothing writes first: {'; '.join(dict.fromkeys(problems))}. "
            "Write each key first, give it in state=, or add an S.default."
        )


def _walk(node: Node, known: Keys, problems: list[str]) -> Keys:
    """Return the keys that may exist after `node`, given those that may exist before it. `None` means any key.

    Each read of a key that cannot exist is added to `problems`.
    """

    def read(keys: Iterable[str], *, strictly: bool = False) -> None:
        for key in sorted(keys):
            # An earlier run may have stored an `app:` or `user:` key, so a transform may look for one. A step needs it.
            if known is not None and key not in known and (strictly or not key.startswith((APP, USER))):
                problems.append(f"`{node.__name__}` reads {key!r}")

    match node:
        case Chain():
            for part in node.parts:
                known = _walk(part, known, problems)
            return known
        case Both():
            return union([_walk(part, known, problems) for part in node.parts])
        case Switch():
            read([] if node.key is None else [node.key])
            return union([known, *(_walk(route, known, problems) for route in node.routes.values())])
        case Leaf():
            read((node.reads or frozenset()) - node.optional)
            return node.keys_after(known)
        case Step():
            read(node.needs, strictly=True)
    return union([known, node.writes])
