"""Fails at import, with a clear message, if an SDK has lost a private name that an adapter relies on."""

import contextlib
import importlib.metadata
import inspect
from collections.abc import Callable, Iterator
from typing import Concatenate


@contextlib.contextmanager
def private_names(distribution: str, *, adapter: str) -> Iterator[Callable[Concatenate[object, ...], None]]:
    """Wrap the imports of an SDK's private names. The block gets a function that checks private attributes.

    Args:
        distribution: The SDK's name on PyPI.
        adapter: The end of the adapter's distribution name, whose requirements give the tested versions.

    Raises:
        ImportError: A name has gone. The message says which, and what to install.

    Example:
        with private_names("some-sdk", adapter="some") as require:
            from some_sdk._loop import Loop

            require(Loop, "_next_turn", "_tools")
    """
    try:
        yield _require
    except (ImportError, AttributeError) as error:
        package = f"flyteplugins-agents-{adapter}"
        raise ImportError(
            f"{package} does not work with {distribution} {_version(distribution)}: {error}. Install a version that it "
            f'was tested with, as in pip install "{_tested(package, distribution)}", or upgrade {package}.'
        ) from error


def _require(owner: object, *names: str) -> None:
    for name in names:
        if not (hasattr(owner, name) or (isinstance(owner, type) and _instances_have(owner, name))):
            raise AttributeError(f"`{getattr(owner, '__name__', type(owner).__name__)}.{name}` has gone")


def _instances_have(cls: type, name: str) -> bool:
    """Whether a class declares an attribute, or has a method that uses it."""
    for base in cls.__mro__:
        methods = (inspect.unwrap(member) for member in vars(base).values() if inspect.isfunction(member))
        if name in inspect.get_annotations(base) or any(name in method.__code__.co_names for method in methods):
            return True
    return False


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(which is not installed)"


def _tested(package: str, distribution: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires(package) or ():
            if requirement.startswith(distribution):
                return requirement
    return distribution
