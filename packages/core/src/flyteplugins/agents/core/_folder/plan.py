"""What a restore is to do."""

from dataclasses import dataclass, field

from . import git
from .tree import Changes, Tree, node_of


@dataclass
class Plan:
    """The new state of some paths.

    Attributes:
        contents: The content of those files that no capture has, by digest.
        moves: First of all, each of these ignored paths gets its old name back.
    """

    changes: Changes = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)
    moves: dict[str, str] = field(default_factory=dict)

    def write(self, path: str, content: bytes) -> None:
        self.changes[path], chunks = node_of(content)
        self.contents |= chunks

    def make_readable(self, repository: str, tree: Tree) -> None:
        """Settings are never captured, but a repository that is made anew may need some."""
        if settings := git.needed_settings(repository, tree):
            self.write(f"{repository}/config", settings)
