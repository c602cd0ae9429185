"""Finding, before anything runs, the keys that are read and that nothing writes."""

from collections.abc import Iterable

from .._errors import ConfigError
from .change import APP, USER, State
from .nodes import Both, Chain, Keys, Leaf, Node, Switch, union
from .step import Step


def check(pipeline: Node, state: State) -> None:
    problems: list[str] = []
    _walk(pipeline, frozenset(state), problems)
    if problems:
        raise ConfigError(
            f"Nothing earlier in the pipeline writes what these read: {'; '.join(dict.fromkeys(problems))}. "
            "Write each key first, give it in state=, or add an S.default."
        )


def _walk(node: Node, known: Keys, problems: list[str]) -> Keys:
    """The keys that there may be after `node`, given those before. `None` is any."""

    def read(keys: Iterable[str], *, strictly: bool = False) -> None:
        for key in sorted(keys):
            # A transform can test for a key that an earlier run may have left.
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
            return node.leaves(known)
        case Step():
            read(node.needs, strictly=True)
    return union([known, node.writes])
