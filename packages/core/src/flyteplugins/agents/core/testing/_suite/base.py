"""What every group of scenarios shares."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import pytest

from .._driver import Driver
from .._provider import Call, Conversation, Reply, Script
from .._world import World

Worlds: TypeAlias = Callable[..., World]

ALL_FOUR = ["lookup", "reserve", "refund", "notify"]


@pytest.mark.asyncio
class Scenarios:
    driver: ClassVar[Driver]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "entry" in metafunc.fixturenames:
            metafunc.parametrize("entry", self.driver.entries)

    @pytest.fixture
    def worlds(self, tmp_path: Path) -> Worlds:
        """Makes worlds that share nothing."""
        numbers = itertools.count()
        return lambda **keywords: World(self.driver, tmp_path / str(next(numbers)), **keywords)

    @pytest.fixture
    def world(self, worlds: Worlds) -> Iterator[World]:
        with worlds() as world:
            yield world

    @pytest.fixture(autouse=True)
    def _declared_failure(self, request: pytest.FixtureRequest) -> None:
        unsupported = self.driver.unsupported
        if reason := unsupported.get(request.node.name) or unsupported.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


def once(name: str, args: dict[str, Any] | str | None = None) -> Script:
    """A script that calls one tool, and then answers."""
    return in_turns([Call(name, {} if args is None else args)])


def in_turns(*turns: list[Call]) -> Script:
    """A script that makes these calls, a list a turn, and then answers."""
    starts = [0, *itertools.accumulate(map(len, turns))]

    def script(conversation: Conversation) -> Reply:
        if (done := len(conversation.results)) < starts[-1]:
            return Reply(calls=turns[starts.index(done)])
        return Reply(text=f"All done, reference {conversation.nonce}.")

    return script


def echo(conversation: Conversation) -> Reply:
    """A script that answers at once, differently each time that it is asked."""
    return Reply(text=f"{conversation.prompts[-1]} {conversation.nonce}")
