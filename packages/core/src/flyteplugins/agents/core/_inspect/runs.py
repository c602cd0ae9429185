"""`Runs`: recorded runs, from Python."""

import asyncio
import builtins
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO

from .._codec import NotJsonError, TooBigError, serialise, to_json
from .._errors import ConfigError
from .._events import AgentEvent
from .._flyte.context import is_in_pod
from .._job import Job
from .._journal import questions
from .._journal.choice import Stores, store_at
from .._journal.protocol import Store
from .._records.labels import check_labels
from .._records.waits import Wait
from .._run.budget import Budget, check_budget
from .._run.options import RunOptions
from . import bundle, cancelling, deletion, diff, ending, erasure, export, fork, jobs, listing, pruning, waits, watch
from .describe import describe, load_timeline
from .files import Captures
from .info import Erased, ForkedRun, ImportedRun, Pruned, RunInfo, RunStatus
from .tree import RunTree, get_if_readable, load_tree, not_found

_NOT_GIVEN: Any = object()


class Runs:
    """Start jobs, and look at, answer and manage recorded runs, from any process that can reach their store.

    Ids are exact: `find` and `find_wait` complete the start of one. An unknown id raises `NotFoundError`, and a store
    or a run that cannot be read raises `JournalError`.

    Args:
        url: An object store or a folder, as for `FLYTE_AGENTS_STORE`. By default, the current store.

    Example:
        ```py
        runs = Runs()
        for wait in await runs.waits():
            await runs.approve(wait.id, by="the duty manager")
        ```
    """

    def __init__(self, url: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(url, str | os.PathLike | None):
            raise ConfigError(f"Runs takes the URL of a store or the path of a folder, not {url!r}.")
        # A pod imports its module before it knows where the store is, so there it is looked for at the first use.
        self._found = store_at(os.fspath(url)) if url else None if is_in_pod() else Stores().shared

    @property
    def _store(self) -> Store:
        self._found = self._found or Stores().shared
        return self._found

    @property
    def location(self) -> str:
        """Where the store is, for use in messages."""
        return self._store.location

    # Starting and ending

    async def start(
        self,
        job: Callable[..., Any],
        inputs: Mapping[str, Any],
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        budget: Budget | None = None,
    ) -> RunInfo:
        """Queue a job for a `Worker`, which need not be running. The same id and inputs again give the same run.

        If the job is a Flyte task and Flyte is initialised against a backend, this launches its deployed version there.

        Args:
            job: A module-level function, or a Flyte task.
            inputs: Its arguments by name. They are checked against its signature, and stored as JSON.
            run_id: By default, a new random id. Within a job, a tool or a task, every attempt gets the same one.
            labels: Texts by which `list`, `waits` and `erase` find the run.
            budget: The most that the job may spend. Starting the same run again does not change it.

        Raises:
            ConfigError: An argument is invalid. Nothing is stored.
            RunConflictError: The id belongs to another run, or to this job with other inputs or labels.
            LaunchError: Flyte did not launch the job. It stays queued.
        """
        RunOptions(run_id=run_id, budget=budget)  # Checks both.
        async with self._store.connected():
            return await jobs.start(self._store, Job(job), inputs, run_id, check_labels(labels), budget)

    async def result(self, run_id: str, *, timeout: float | timedelta | None = None) -> Any:
        """Wait for a run's end, and return its stored output as JSON. Nothing is replayed.

        Raises:
            NotFoundError: No run has this id.
            RunFailedError: The run has failed. If that was for its budget, the error is a `BudgetExceededError`.
            RunCancelledError: The run was cancelled.
            TimeoutError: `timeout` seconds have passed. The run goes on.
        """
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not (type(seconds) in (int, float) and seconds >= 0):
            raise ConfigError(f"timeout= takes seconds or a timedelta, from 0, not {timeout!r}.")
        async with self._store.connected():
            return await ending.result(self._store, self._check_id(run_id), seconds)

    async def cancel(self, run_id: str, *, reason: str | None = None, by: str | None = None) -> RunInfo:
        """End a run for good, with the runs that it started, and return it. A run that has finished stays finished.

        A live attempt is stopped and its tools are cancelled. Open waits are withdrawn, and any later attempt raises
        `RunCancelledError`. A job's Flyte run is aborted, with its children.

        Raises:
            NotFoundError: No run has this id.
        """
        if not (isinstance(reason, str | None) and isinstance(by, str | None)):
            raise ConfigError("reason= and by= take text.")
        async with self._store.connected():
            await cancelling.cancel(self._store, self._check_id(run_id), reason, by)
            return (await self._tree(run_id)).info()

    async def retry(self, run_id: str, *, budget: Budget | None = None, by: str | None = None) -> RunInfo:
        """Queue a failed job again, and return it. It goes on from its recorded steps.

        Args:
            run_id: The job's id.
            budget: A new budget. By default, the job keeps its old one.
            by: Who asked for the retry, which is recorded. By default, this process's user.

        Raises:
            NotFoundError: No run has this id.
            ConfigError: The run is not a job, or has not failed.
            RunCancelledError: The run was cancelled.
        """
        check_budget(budget)
        if not isinstance(by, str | None):
            raise ConfigError(f"by= takes the name of whoever retries the job, not {by!r}.")
        async with self._store.connected():
            await jobs.retry(self._store, self._check_id(run_id), budget, by)
            return (await self._tree(run_id)).info()

    # Reading

    async def get(self, run_id: str) -> RunInfo:
        """Return the status, totals, output and waits of the run with this id. Raises `NotFoundError`."""
        async with self._store.connected():
            return (await self._tree(run_id)).info()

    async def watch(self, run_id: str, *, after: str | None = None) -> AsyncGenerator[AgentEvent, None]:
        """Yield the events of a run and of its nested runs: the recorded ones, and then new ones as they happen.

        It goes on through crashes, retries and suspensions, and gives each step and each request once. The last event
        is the run's own `agent_end`, when it has finished, failed or been cancelled. A turn that was cut off and gets
        another answer has a second `turn_start`, so start a turn's text anew at each.

        Args:
            run_id: Any recorded run.
            after: The `cursor` of the last event that you have had.

        Raises:
            NotFoundError: No run has this id, or the run is deleted meanwhile.
            ConfigError: `after` is not a cursor of this run.

        Example:
            ```py
            async for event in runs.watch("t-42"):
                if event.type == "text_delta":
                    print(event.data["text"], end="")
            ```
        """
        events = watch.watch(self._store, self._check_id(run_id), after)
        async with self._store.connected(), contextlib.aclosing(events):
            async for event in events:
                yield event

    async def list(
        self,
        *,
        status: RunStatus | str | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = 100,
        after: str | None = None,
        nested: bool = False,
    ) -> builtins.list[RunInfo]:
        """Return a page of outermost runs, newest first. A damaged run is left out, with a warning.

        Args:
            status: Only the runs with this status.
            labels: Only the runs that have all these labels.
            limit: The size of the page, or `None` for all runs.
            after: The id of the last run on the previous page.
            nested: Also list the runs that other runs started.

        Raises:
            ConfigError: `status`, `labels` or `limit` is invalid.
            NotFoundError: No run has the id `after`.
        """
        if limit is not None and (type(limit) is not int or limit < 1):
            raise ConfigError(f"limit= takes a whole number from 1, or None for all runs, not {limit!r}.")
        if status is not None and status not in tuple(RunStatus):
            raise ConfigError(f"status= takes one of {', '.join(RunStatus)}, not {status!r}.")
        wanted, after = None if status is None else RunStatus(status), None if after is None else self._check_id(after)
        async with self._store.connected():
            page = listing.trees(
                self._store, status=wanted, labels=check_labels(labels), nested=nested, limit=limit, after=after
            )
            return [tree.info() async for tree in page]

    async def find(self, prefix: str) -> str:
        """Return the id of the one run whose id is `prefix` or starts with it.

        Raises:
            NotFoundError: No run matches.
            ConfigError: Several runs match.
        """
        async with self._store.connected():
            return await listing.complete_id(self._store, prefix)

    async def describe(self, run_id: str) -> dict[str, Any]:
        """Return a run's steps and costs as JSON, as `flyte agents show` prints them. Raises `NotFoundError`.

        The keys are `steps`, the number of `attempts`, the `total` and `replayed` costs, and `resume`. That is a
        sentence on how to resume the run, or `None` if there is nothing to resume.
        """
        async with self._store.connected():
            return await describe(self._store, await self._tree(run_id))

    async def report(self, run_id: str, *, fragment: bool = False) -> str:
        """Return a run's report, as an HTML page that needs no other file. Raises `NotFoundError`.

        With `fragment`, return only the report's `<section>`, without the page around it and without its styles.
        """
        from .._report import page  # Jinja is slow to import.

        async with self._store.connected():
            tree = await self._tree(run_id)
            timeline = await load_timeline(self._store, tree)
        return await asyncio.to_thread(page.fragment if fragment else page.document, timeline, tree.status)

    async def diff(self, first: str, second: str) -> builtins.list[dict[str, Any]]:
        """Compare the runs with the ids `first` and `second`. Raises `NotFoundError`.

        Returns:
            A dict for each step of either run. `step` is its path, and `status` is "same", "differs", "only in A" or
            "only in B". `changes` names what differs in the model's configuration, and `values` has the parts that
            differ, each as `a` and `b`.
        """
        async with self._store.connected():
            runs = [await self._store.read(self._check_id(run_id)) for run_id in (first, second)]
        if missing := [run.id for run in runs if not run.entries]:
            raise not_found(self._store, missing[0])
        return [*diff.differences(*runs)]

    # Files

    async def files(self, run_id: str) -> dict[str, dict[str, str]]:
        """Return, by step and path, whether a file was "added", "changed" or "deleted", or "rescued" by a restore.

        Raises:
            NotFoundError: No run has this id.
            ConfigError: The run had no `folder=`.
        """
        async with self._store.connected():
            return (await self._captures(run_id)).listing()

    async def write_files(self, run_id: str, output: str | os.PathLike[str], *, at: str | int | None = None) -> None:
        """Write a run's folder as it was at a step.

        Args:
            run_id: A run that had a `folder=`.
            output: A folder that is missing or empty.
            at: A call such as `"turn-3/call-1"`, for the files after it, or a turn such as `3`, for those before its
                calls. `"start"` is the first capture, and `"rescue-1"` has only the files that a restore rescued. By
                default, the latest capture.

        Raises:
            NotFoundError: No run has this id.
            ConfigError: The run has no files or no such step, or `output` is not empty.
            FolderError: A file cannot be written.
        """
        if not (isinstance(output, str | os.PathLike) and os.fspath(output)):
            raise ConfigError(f"write_files takes the path of a new folder, not {output!r}.")
        async with self._store.connected():
            await (await self._captures(run_id)).write(at, Path(output))

    async def diff_files(self, run_id: str, *, at: str | int | None = None) -> str:
        """Return a unified diff of what a call changed, or a turn's calls or, by default, the whole run.

        Raises:
            NotFoundError: No run has this id.
            ConfigError: The run has no files, or no such step.
        """
        async with self._store.connected():
            return await (await self._captures(run_id)).diff(at)

    async def _captures(self, run_id: str) -> Captures:
        if not (run := await self._store.read(self._check_id(run_id))).entries:
            raise not_found(self._store, run_id)
        return Captures(self._store, run)

    # Answering

    async def waits(self, *, run_id: str | None = None, labels: Mapping[str, str] | None = None) -> builtins.list[Wait]:
        """Return what runs are waiting for, oldest first.

        Args:
            run_id: Only the waits of this run and of those that it started.
            labels: Only the waits of the runs that have all these labels.

        Raises:
            NotFoundError: No run has the id `run_id`.
        """
        wanted = check_labels(labels).items()
        async with self._store.connected():
            found = await waits.open_waits(self._store) if run_id is None else (await self._tree(run_id)).waits
            if not wanted:
                return found
            runs = {  # The run that asks has its own labels and those of the runs around it, if it is stored here.
                wait.id: await self._store.get(wait.asked_by, summary=True)
                or await self._store.get(wait.run_id, summary=True)
                for wait in found
            }
            return [wait for wait in found if (run := runs[wait.id]) and wanted <= run.state.labels.items()]

    async def find_wait(self, prefix: str) -> str:
        """Return the id of the one request whose id starts with `prefix`, even if it has been answered.

        Raises:
            NotFoundError: No request matches.
            ConfigError: Several requests match.
        """
        async with self._store.connected():
            return await waits.complete_id(self._store, prefix)

    async def asked_by(self, id: str) -> str:
        """Return the id of the run that has made a request, even if that has been answered. Raises `NotFoundError`."""
        async with self._store.connected():
            return await waits.asked_by(self._store, id)

    async def decision(self, id: str) -> dict[str, Any] | None:
        """Return how a request was settled, or `None` if the store has no answer to it.

        The keys are `outcome` ("approved", "denied", "answered", "resolved" or "expired"), `by`, the time `at`, and
        `reason`, which is `None` unless a denial gave one.
        """
        async with self._store.connected():
            return await waits.decision(self._store, id)

    async def approve(self, id: str, *, by: str | None = None) -> Wait:
        """Let a waiting call run, and return the wait that was approved.

        A job or a live run goes on by itself. Start any other run again.

        Args:
            id: The wait's id.
            by: Who decided. By default, this process's user.

        Raises:
            NotFoundError: No request has this id, or its run no longer waits for it.
            AlreadyDecidedError: The request has been answered, or has expired.
            ConfigError: The request is not for an approval.
        """
        return await self._settle(id, questions.APPROVAL, {"approved": True}, by)

    async def deny(self, id: str, *, reason: str | None = None, by: str | None = None) -> Wait:
        """Refuse a waiting call, and return the wait that was denied.

        Args:
            id: The wait's id.
            reason: What to tell the model.
            by: Who decided. By default, this process's user.

        Raises:
            NotFoundError: No request has this id, or its run no longer waits for it.
            AlreadyDecidedError: The request has been answered, or has expired.
            ConfigError: The request is not for an approval.
        """
        if not isinstance(reason, str | None):
            raise ConfigError(f"reason= takes text, not {reason!r}.")
        return await self._settle(id, questions.APPROVAL, {"approved": False, "reason": reason}, by)

    async def answer(self, id: str, value: Any, *, by: str | None = None) -> Wait:
        """Answer a question from `ask_user`, and return it.

        Args:
            id: The wait's id.
            value: The answer, whose JSON must fit the wait's `schema`.
            by: Who answered. By default, this process's user.

        Raises:
            NotFoundError: No request has this id, or its run no longer waits for it.
            AlreadyDecidedError: The question has been answered, or has expired.
            ConfigError: The answer does not fit, or the request is not a question. It stays open.
        """
        return await self._settle(id, questions.QUESTION, {"value": _storable("An answer must be", value)}, by)

    async def resolve(self, id: str, *, result: Any = _NOT_GIVEN, retry: bool = False, by: str | None = None) -> Wait:
        """Say what became of an interrupted call that is not retry-safe. A job goes on; start another run again.

        Args:
            id: The wait's id.
            result: The call took effect, and the model gets this as its result.
            retry: The call took no effect, and may run again.
            by: Who decided. By default, this process's user.

        Raises:
            NotFoundError: No request has this id, or its run no longer waits for it.
            AlreadyDecidedError: The call has been resolved.
            ConfigError: The request is for an approval, both or neither of `result` and `retry` are given, or
                `result` has no JSON form.
        """
        if not isinstance(retry, bool) or retry == (result is not _NOT_GIVEN):
            raise ConfigError("Give either result= or retry=True.")
        answer = {"retry": True} if retry else {"result": _storable("result= takes", result)}
        return await self._settle(id, questions.OUTCOME, answer, by)

    async def _settle(self, id: str, kind: str, answer: dict[str, Any], by: str | None) -> Wait:
        async with self._store.connected():
            return await waits.settle(self._store, id, kind, answer, by)

    # Adding and deleting

    async def fork(self, run_id: str, at: str | int) -> ForkedRun:
        """Copy a run up to a step. Run your agent with the copy's `id` as `run_id=` to go on from there.

        Args:
            run_id: The run to copy. It stays as it is.
            at: The first step to run again, such as `3`, `"turn-3"` or `"turn-3/call-1"`.

        Raises:
            NotFoundError: No run has this id.
            ConfigError: The run has no such step.
        """
        async with self._store.connected():
            made, again = fork.fork(await bundle.load(self._store, self._check_id(run_id)), at)
            await bundle.add_runs(self._store, made, {})
            return ForkedRun(**vars((await self._tree(made[0].id)).info()), may_run_again=again)

    async def export(self, run_id: str) -> bytes:
        """Return a run and those that it started as JSON lines, for `import_` or `testing.replaying`.

        Raises:
            NotFoundError: No run has this id.
        """
        return await self._export(run_id, scope={})

    async def _export(self, run_id: str, *, scope: Mapping[str, str]) -> bytes:
        """As `export`, but the result names no outer run that lacks the labels in `scope`."""
        async with self._store.connected():
            loaded = await bundle.load(self._store, self._check_id(run_id))
            outer = bundle.outer_runs(loaded) if scope else ()
            if hidden := {one for one in outer if not await self._has_labels(one, scope)}:
                loaded = bundle.without_mention_of(loaded, hidden)
            return "".join(export.lines(await bundle.with_chunks(self._store, loaded))).encode()

    async def import_(self, source: bytes | str | os.PathLike[str] | BinaryIO) -> ImportedRun:
        """Add an exported run to the store, whole or not at all.

        Args:
            source: What `export` returned, or a file that contains it, given by its path or opened for reading.

        Raises:
            ConfigError: The export is cut off, altered or in a newer format, or its id belongs to another run.
        """
        parsed = export.parse(*await asyncio.to_thread(_read_export, source))
        async with self._store.connected():
            new = await bundle.add(self._store, parsed)
            return ImportedRun(**vars((await self._tree(parsed.runs[0].id)).info()), new=new)

    async def delete(self, run_id: str) -> None:
        """Delete a run, with the runs that it started and their waits. Starting it again then repeats all its steps.

        Raises:
            NotFoundError: No run has this id.
            RunConflictError: The run, or one that it started, is running. Nothing is deleted.
        """
        async with self._store.connected():
            await deletion.delete_runs(self._store, [self._check_id(run_id)])

    async def erase(self, *, labels: Mapping[str, str], dry_run: bool = False) -> Erased:
        """Remove every run that has all these labels, and leave none of its text in the store's files.

        Their nested runs, forks and waits go too. So do the exchanges that they added to memory, with the copies of
        those in other runs' logs. This reads the whole store and rebuilds a SQLite file, while other runs' writes wait.
        If it is killed or fails, call it again with the same labels.

        Args:
            labels: At least one label, such as `{"customer": "c7"}`.
            dry_run: Change nothing, and only return what would be erased.

        Raises:
            ConfigError: `labels` is empty or invalid.
            RunConflictError: One of the runs is running, or an unfinished run without the labels would repeat it.
                Nothing is erased.
            JournalError: Some text may be left, because a run is damaged or another program holds the SQLite file.
        """
        if not (wanted := check_labels(labels)):
            raise ConfigError('erase needs at least one label, such as labels={"customer": "c7"}.')
        async with self._store.connected():
            return await erasure.erase(self._store, wanted, dry_run=dry_run)

    async def prune(
        self,
        run_ids: Iterable[str] | None = None,
        *,
        older_than: timedelta = timedelta(0),
        unfinished: bool = False,
        rescued: bool = False,
        memory: bool = False,
        dry_run: bool = False,
    ) -> Pruned:
        """Delete the finished runs that no retry still needs. A live run is always spared.

        It first finishes any deletion that was killed half way, and counts those runs as deleted too.

        Args:
            run_ids: Consider only these runs, so an empty list deletes none. By default, all runs.
            older_than: Spare what has changed within this time.
            unfinished: Also delete runs that could be resumed, and damaged runs that `run_ids` names.
            rescued: Also delete runs that hold files which a restore has overwritten or deleted.
            memory: Also delete all conversations. To delete one, use `delete_memory`.
            dry_run: Delete nothing, and only return what would be deleted.

        Raises:
            NotFoundError: One of `run_ids` is unknown. Nothing is deleted.
            ConfigError: `older_than` is invalid, or `memory` is combined with ids.
        """
        if isinstance(run_ids, str) or not isinstance(run_ids, Iterable | None):
            raise ConfigError(f"prune takes a list of ids, not {run_ids!r}. For one run, write prune([run_id]).")
        ids = None if run_ids is None else [self._check_id(run_id) for run_id in run_ids]
        if memory and ids:
            raise ConfigError("memory=True deletes all conversations, not those of these runs. Use delete_memory(key).")
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise ConfigError(f"older_than= takes a timedelta that is not negative, not {older_than!r}.")
        seconds = older_than.total_seconds()
        async with self._store.connected():
            return await pruning.prune(
                self._store,
                ids,
                seconds=seconds,
                unfinished=unfinished,
                rescued=rescued,
                memory=memory,
                dry_run=dry_run,
            )

    async def _has_labels(self, run_id: str, labels: Mapping[str, str]) -> bool:
        """Whether a readable run has this id and all these labels. Unlike `get`, this reads no nested run."""
        async with self._store.connected():
            found = await get_if_readable(self._store, run_id) if run_id.isprintable() else None
        return found is not None and labels.items() <= found.state.labels.items()

    async def _tree(self, run_id: str) -> RunTree:
        return await load_tree(self._store, self._check_id(run_id))

    def _check_id(self, run_id: str) -> str:
        if not (isinstance(run_id, str) and run_id.isprintable()):
            raise not_found(self._store, run_id)
        return run_id


def _storable(subject: str, value: object) -> Any:
    try:
        return serialise({"value": to_json(value)})[1]["value"]
    except (NotJsonError, TooBigError) as error:
        raise ConfigError(f"{subject} a value that can be stored as JSON ({error}).") from error


def _read_export(source: bytes | str | os.PathLike[str] | BinaryIO) -> tuple[bytes, str]:
    """Return an export's content, and the name to give it in an error message."""
    if isinstance(source, str | os.PathLike):
        try:
            return Path(source).read_bytes(), os.fspath(source)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ConfigError(f"Cannot read the export {os.fspath(source)[:200]!r}: {reason}.") from error
    content: object = source.read() if hasattr(source, "read") else source
    if not isinstance(content, bytes | bytearray | memoryview):
        raise ConfigError(f'import_ takes bytes, a path, or a file opened with "rb", not {type(source).__name__}.')
    return bytes(content), str(getattr(source, "name", "The export"))
