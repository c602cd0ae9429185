"""The one bridge from sync code to async code, and the one back."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from .background import loop_of_this_thread
from .private import run_in_thread

P = ParamSpec("P")
R = TypeVar("R")


def run_coro_sync(coro: Coroutine[Any, Any, R]) -> R:
    """Run a coroutine on the calling thread's persistent background loop, and return or raise what it does.

    Ctrl-C cancels the coroutine, and is raised once that has ended, or after ten seconds or a second Ctrl-C.
    """
    return loop_of_this_thread().run(coro)


def sync_variant(afunc: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, R]:
    """The blocking twin of an async function, with its signature and docstring."""

    @functools.wraps(afunc)
    def blocking(*args: P.args, **kwargs: P.kwargs) -> R:
        return run_coro_sync(afunc(*args, **kwargs))

    blocking.__name__ += "_sync"
    blocking.__qualname__ += "_sync"
    return blocking


def is_async(func: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)


async def call_any(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async. A sync one gets a thread, so that it cannot stall the loop."""
    if is_async(func):
        return await func(*args, **kwargs)

    def call() -> Any:
        try:
            return func(*args, **kwargs)
        except StopIteration as error:  # A future cannot carry this one, and its waiter would hang.
            raise RuntimeError("the function raised StopIteration") from error

    result = await run_in_thread(call)
    return await result if inspect.isawaitable(result) else result
