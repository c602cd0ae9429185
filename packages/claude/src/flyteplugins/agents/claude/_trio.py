"""Serve a program that runs under trio, as the SDK does.

Core needs asyncio, so the run works on core's background loop, and the program's callbacks are sent back to trio.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import importlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import anyio
import sniffio
from anyio.lowlevel import RunVar

from flyteplugins.agents.core import ConfigError, run_coro_sync

T = TypeVar("T")

# What asyncio raises when trio code awaits it.
NO_LOOP = "no running event loop"

_loop = RunVar[asyncio.AbstractEventLoop]("flyteplugins.agents.claude.loop")
_stop = contextvars.ContextVar[Callable[[Exception], None]]("flyteplugins.agents.claude.stop")


def is_running() -> bool:
    """Whether the caller is a trio task."""
    try:
        return asyncio.current_task() is None
    except RuntimeError:
        return True


async def on_asyncio(work: Coroutine[Any, Any, T], *, shield: bool = False) -> T:
    """Await `work` here or, under trio, on an event loop in another thread. `shield` ignores trio's cancellation."""
    if not is_running():
        return await work
    if (loop := _loop.get(None)) is None:
        _loop.set(loop := run_coro_sync(_running_loop()))
    # `anyio.run` names trio in this variable, and the SDK would then use trio on the asyncio loop.
    context = contextvars.copy_context()
    context.run(sniffio.current_async_library_cvar.set, None)
    future = context.run(asyncio.run_coroutine_threadsafe, work, loop)
    try:
        with anyio.CancelScope(shield=shield):
            await anyio.to_thread.run_sync(concurrent.futures.wait, [future], abandon_on_cancel=True)
    finally:
        future.cancel()
    return future.result()


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def on_trio(func: Callable[..., Awaitable[T]]) -> Callable[..., Coroutine[Any, Any, T]]:
    """Return a function for asyncio to await, which runs `func` in a new task of the caller's trio loop.

    Cancelling it cancels that task, and waits until the task has ended.
    """
    trio = importlib.import_module("trio")  # It is not a dependency: only a program that runs under it gets here.

    token = trio.lowlevel.current_trio_token()

    @functools.wraps(func)
    async def call(*args: Any, **kwargs: Any) -> T:
        scope, outcome = trio.CancelScope(), concurrent.futures.Future[T]()
        ended = concurrent.futures.Future[None]()

        async def run() -> None:
            try:
                with scope:
                    outcome.set_result(await func(*args, **kwargs))
            except BaseException as error:  # noqa: BLE001 - the caller raises it, and trio would crash
                if not _is_cancellation(error, trio.Cancelled):
                    outcome.set_exception(error)
            finally:
                ended.set_result(None)

        with contextlib.suppress(trio.RunFinishedError):
            spawn = functools.partial(trio.lowlevel.spawn_system_task, run, context=contextvars.copy_context())
            token.run_sync_soon(spawn)
            waiting = asyncio.wrap_future(ended)
            try:
                await asyncio.shield(waiting)
            except asyncio.CancelledError:
                with contextlib.suppress(trio.RunFinishedError):
                    token.run_sync_soon(scope.cancel)
                    await asyncio.shield(waiting)
                raise
        return await _result(outcome)

    return call


@contextlib.contextmanager
def stopping_with(stop: Callable[[Exception], None]) -> Iterator[None]:
    """Within the block, pass `stop` the error of a trio callback that has awaited asyncio code."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


async def _result(outcome: concurrent.futures.Future[T]) -> T:
    """Return or raise what a callback did. If it could not do its work, wait to be cancelled with the attempt.

    An error would then be recorded as the callback's own, and a hook that fails lets its call through.
    """
    if outcome.done():  # Otherwise the program has left trio.
        error, stop = outcome.exception(), _stop.get(None)
        if not (stop and isinstance(error, RuntimeError) and str(error) == NO_LOOP):
            return outcome.result()
        refusal = ConfigError(
            "Under trio, a tool, hook or other callback has awaited code that needs asyncio, such as ask_user. Run "
            "that code in a thread: await trio.to_thread.run_sync(run_coro_sync, ask_user(...))."
        )
        refusal.__cause__ = error
        stop(refusal)
    return await asyncio.Future[T]()


def _is_cancellation(error: BaseException, cancelled: type[BaseException]) -> bool:
    return bool(BaseExceptionGroup("", [error]).subgroup(cancelled))
