"""What a resumed run does with the folder that it finds."""

import asyncio
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from flyteplugins.agents.core import (
    DriftError,
    Folder,
    FolderError,
    OutcomeUnknownError,
    RunConflictError,
    S,
    ask_user,
    durable_step,
    step,
)
from flyteplugins.agents.core._folder import identity, restore
from flyteplugins.agents.core.testing._suite.folders import files_in

EDIT, ADD, LOG = "echo edited > a.txt", "mkdir -p new/empty; echo new > new/c.txt", "echo x >> log"
COMMIT = "git checkout -qb fix; git add -A; git commit -qm fix"


async def rescued(runs, caplog, output):
    """Do what the latest warning says, to get rescued files back."""
    await runs.write_files("coding", output, at=re.findall(r"flyte agents files coding --at (\S+)", caplog.text)[-1])
    return output


async def drift_of(runs):
    return [row["note"] for row in (await runs.describe("coding"))["steps"] if row["kind"] == "drift"]


async def test_folder_that_equals_the_last_capture_is_not_touched(coder, caplog):
    await coder.crash(folder := coder.repository(), EDIT, COMMIT)
    coder.sh(folder, "touch a.txt; git status")
    before = {path: path.lstat().st_ctime_ns for path in folder.rglob("*")}
    await coder.run(folder, EDIT, COMMIT)
    assert {path: path.lstat().st_ctime_ns for path in folder.rglob("*")} == before
    assert (coder.ran, caplog.text) == ([EDIT, COMMIT], "")


@pytest.mark.parametrize("place", ["missing", "empty", "clone"])
async def test_edits_and_commits_come_back(coder, either_store, runs, place):
    turns = (EDIT, ADD, "rm b.txt; ln -s a.txt link; chmod +x a.txt", COMMIT)
    await coder.crash(first := coder.repository(), *turns)
    second = {"missing": lambda name: coder.top / name, "empty": lambda name: coder.folder(name, ":")}
    second = second.get(place, coder.clone)("second")
    await coder.run(second, *turns, "git diff --exit-code HEAD; git fsck --strict")
    work = [{path: it for path, it in files_in(one).items() if not path.startswith(".git")} for one in (first, second)]
    assert work[0] == work[1]
    assert coder.sh(second, "git log --format='%H %D' -1; git status -s") == coder.sh(
        first, "git log --format='%H %D' -1"
    )
    assert coder.ran[:-1] == list(turns)
    assert (await runs.prune()).runs == ["coding"]


async def test_clone_keeps_its_own_branches_and_settings(coder):
    await coder.crash(coder.repository(), EDIT, COMMIT)
    clone = coder.clone("second")
    coder.sh(clone, "git config user.name kept; git checkout -qb mine; git commit -q --allow-empty -m mine")
    mine = coder.sh(clone, "git rev-parse mine; git checkout -q main")
    await coder.run(clone, EDIT, COMMIT)
    assert coder.sh(clone, "git rev-parse mine^{commit}; git config user.name; git branch --show-current").split() == [
        *(mine, "kept", "fix")
    ]


async def test_clone_gets_a_branch_that_has_no_commit_yet(coder):
    await coder.crash(coder.repository(), "git checkout -qb fix")
    await coder.run(clone := coder.clone("second"), "git checkout -qb fix")
    assert coder.sh(clone, "git branch --show-current") == "fix"


async def test_clone_gets_the_files_that_were_never_committed(coder):
    (folder := coder.repository()).joinpath("notes.txt").write_text("mine")
    await coder.crash(folder, EDIT)
    await coder.run(clone := coder.clone("second"), EDIT)
    assert coder.sh(clone, "cat a.txt notes.txt") == "edited\nmine"


async def test_finished_run_brings_a_fresh_checkout_up_and_leaves_a_later_one(coder, runs, caplog):
    await coder.run(coder.folder(), EDIT)
    await coder.run(fresh := coder.folder("fresh"), EDIT)
    assert (fresh / "a.txt").read_text() == "edited\n"
    (fresh / "a.txt").write_text("later")
    await coder.run(fresh, EDIT, on_drift="raise")
    assert ((fresh / "a.txt").read_text(), coder.ran, (await runs.get("coding")).status) == (
        "later",
        [EDIT],
        "finished",
    )
    assert "is left as it is: `a.txt`" in caplog.text


async def test_interrupted_call_is_rolled_back_and_rescued(coder, either_store, runs, caplog):
    folder, last = coder.repository(), f"{LOG}; rm b.txt; {COMMIT}"
    await coder.interrupt(folder, EDIT, doing=f"{last}; touch .git/index.lock")
    await coder.run(folder, EDIT, last)
    assert coder.sh(folder, "cat log; git log --format=%s") == "x\nfix\none"
    assert (await rescued(runs, caplog, coder.top / "back")).joinpath("log").read_text() == "x\n"
    assert (await runs.prune()).spared == 1
    assert (await runs.prune(rescued=True)).runs == ["coding"]


async def test_edit_after_the_crash_is_kept_beside_a_rollback(coder, runs):
    await coder.interrupt(folder := coder.folder(), EDIT, doing=f"{LOG}; rm b.txt")
    (folder / "notes.txt").write_text("mine")
    await coder.run(folder, EDIT, f"{LOG}; rm b.txt")
    assert coder.sh(folder, "cat log notes.txt; ls") == "x\nminea.txt\nlog\nnotes.txt"
    assert await drift_of(runs) == ["the files `notes.txt`"]


@pytest.mark.parametrize(
    ("call", "later", "files"),
    [
        ("mv src lib", ":", ["a.txt", "b.txt", "lib", "lib/c.txt"]),
        ("mv src lib", "touch lib/mine", None),
        ("mv a.txt src", "touch .env", [".env", "b.txt", "src", "src/a.txt", "src/c.txt"]),
        ("rm a.txt", "touch .env", [".env", "b.txt", "src", "src/c.txt"]),
        (LOG, "mv a.txt mine.txt", ["b.txt", "log", "mine.txt", "src", "src/c.txt"]),
        (LOG, "rm a.txt", ["b.txt", "log", "src", "src/c.txt"]),
    ],
)
async def test_moves_and_deletions_go_to_whoever_made_them(coder, caplog, call, later, files):
    folder = coder.folder(command="echo one > a.txt; echo two > b.txt; mkdir src; echo three > src/c.txt; sleep 0.03")
    await coder.interrupt(folder, doing=call)
    coder.sh(folder, later)
    await coder.run(folder, call if files else "test -f src/c.txt -a -f lib/mine -a ! -e lib/c.txt")
    assert not files or sorted(files_in(folder)) == files
    unsure = re.findall(r"changed or deleted `a.txt`. These were (put back|left)", caplog.text)
    assert unsure == (["put back"] if call == "rm a.txt" else ["left"] if later == "rm a.txt" else [])


@pytest.mark.parametrize(
    "call", ["mv src lib; touch lib/cache/new", "mv .env env.bak", "mv src/cache kept", "mkdir lib; mv .env src lib"]
)
async def test_ignored_paths_that_an_interrupted_call_moved_are_moved_back(coder, runs, caplog, call):
    start = "echo cache > .gitignore; mkdir -p src/cache; echo c | tee src/c.txt src/cache/c; echo SECRET > .env"
    await coder.interrupt(folder := coder.folder(command=f"{start}; sleep 0.03"), doing=call)
    await coder.run(folder, ":")
    assert files_in(folder).items() >= files_in(coder.folder("before", start)).items()
    assert (coder.sh(folder, "ls"), "ignored" in caplog.text) == ("src", False)
    assert not any("env" in path for files in (await runs.files("coding")).values() for path in files)


async def test_rollback_does_not_delete_what_was_taken_from_an_ignored_folder(coder):
    folder = coder.folder(command="echo data > .gitignore; mkdir data; echo mine > data/a.csv; sleep 0.03")
    await coder.interrupt(folder, doing=(call := "mkdir inputs; mv data/* inputs"))
    with pytest.raises(DriftError, match=r"`inputs/a\.csv`\. Nothing was touched"):
        await coder.run(folder, call)
    assert (folder / "inputs/a.csv").read_text() == "mine\n"


async def test_folder_that_a_rollback_cannot_delete_is_named(coder, caplog):
    await coder.interrupt(folder := coder.folder(), doing="mkdir -p app/src; touch app/src/a app/src/.env")
    await coder.run(folder, ":")
    assert "had made `app`. These stay" in caplog.text


async def test_file_that_an_interrupted_call_began_to_ignore_is_rolled_back(coder):
    call = f"{LOG}; mkdir built; printf 'log\\nbuilt\\n' > .gitignore"
    await coder.interrupt(folder := coder.folder(command="echo first > log"), doing=call)
    await coder.run(folder, f"set -e; {call}")
    assert (folder / "log").read_text() == "first\nx\n"


async def test_unsafe_call_that_undid_an_earlier_one_is_not_rolled_back(coder, runs):
    await coder.interrupt(folder := coder.folder(), LOG, doing="rm log", unsafe=True)
    with pytest.raises(OutcomeUnknownError):
        await coder.run(folder, LOG, EDIT, unsafe=[EDIT])
    assert sorted(files_in(folder)) == ["a.txt", "b.txt"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_generations", [True, False], ids=["generations", "as on overlayfs"])
async def test_new_checkout_with_the_old_inode_is_not_an_unsafe_calls_work(coder, runs, monkeypatch, has_generations):
    if not has_generations:
        monkeypatch.setattr(identity, "_generation", lambda _: b"")
    await coder.interrupt(folder := coder.folder(), EDIT, doing=":", unsafe=True)
    inode = folder.stat().st_ino
    shutil.rmtree(folder)
    for number in range(200):
        (new := coder.top / f"new-{number}").mkdir()
        if new.stat().st_ino == inode:
            break
    else:
        pytest.skip("This file system did not use the inode again.")
    if identity.identity_of(new) == inode:
        pytest.skip("This file system knows neither an inode's generation nor its birth.")
    coder.sh(new.rename(folder), "echo one > a.txt; echo two > b.txt")

    with pytest.raises(OutcomeUnknownError):
        await coder.run(folder, EDIT, LOG, unsafe=[LOG])
    await runs.resolve((await runs.waits())[0].id, result="done")
    await coder.run(folder, EDIT, LOG, unsafe=[LOG])
    assert ((folder / "a.txt").read_text(), coder.ran) == ("edited\n", [])


async def test_ignored_file_that_the_run_has_changed_is_named(coder, caplog):
    start, call = "echo one > a.txt; echo PORT=1 > .env.example; sleep 0.03", "echo PORT=2 > .env.example"
    await coder.crash(folder := coder.folder(command=start), call)
    await coder.crash(folder, call)
    assert caplog.text == ""
    await coder.run(coder.folder("fresh", start), call)
    assert "had made or changed `.env.example`. These are ignored" in caplog.text


async def test_copy_of_a_crashed_folder_is_rolled_back_too(coder):
    folder = coder.folder()
    await asyncio.sleep(0.03)
    await coder.interrupt(folder, EDIT, doing=LOG)
    await coder.run(copy := shutil.copytree(folder, coder.top / "copy"), EDIT, LOG)
    assert (copy / "log").read_text() == "x\n"


def test_heartbeat_tells_a_killed_calls_changes_from_later_ones(coder, tmp_path):
    folder, marker = coder.folder(), tmp_path / "killed"
    last = f"sleep 1.2; {LOG}; test -e {marker} || {{ touch {marker}; kill -9 $PPID; }}"
    command = [sys.executable, coder.PROGRAM, folder, json.dumps([EDIT, last])]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    time.sleep(1.1)  # A heartbeat vouches for one more second.
    (folder / "b.txt").write_text("mine\n")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert coder.sh(folder, "cat log a.txt b.txt; ls -A") == "x\nedited\nmine\na.txt\nb.txt\nlog"


async def test_edits_of_other_files_are_kept_or_raise(coder, runs):
    await coder.crash(folder := coder.folder(), EDIT)
    coder.sh(folder, "echo mine > b.txt")
    with pytest.raises(DriftError, match=r"Somebody has changed `b\.txt`"):
        await coder.run(folder, EDIT, LOG, on_drift="raise")
    await coder.crash(folder, EDIT, LOG)
    assert (await drift_of(runs))[-1] == "the files `b.txt`"
    await coder.run(empty := coder.top / "empty", EDIT, LOG)
    assert coder.sh(empty, "cat a.txt b.txt log") == "edited\nmine\nx"


@pytest.mark.parametrize(
    ("change", "named"), [("echo mine > a.txt", "`a.txt`"), ("git commit -q --allow-empty -m newer", "HEAD commit")]
)
async def test_any_other_folder_is_not_touched(coder, change, named):
    await coder.crash(coder.repository(), EDIT)
    coder.sh(newer := coder.clone("newer"), change)
    before = files_in(newer)
    with pytest.raises(DriftError, match=rf'{named}.*Nothing was touched.*empty folder.*on_drift="continue"'):
        await coder.run(newer, EDIT, LOG)
    assert (files_in(newer), coder.ran) == (before, [EDIT])
    await coder.run(newer, EDIT, LOG, on_drift="continue")
    assert files_in(newer) == before | {"log": (b"x\n", False)}


@pytest.mark.parametrize("answer", [{"result": "done"}, {"retry": True}])
async def test_unsafe_call_is_not_rolled_back_until_it_may_run_again(coder, runs, answer):
    await coder.interrupt(folder := coder.folder(), EDIT, doing=f"{LOG}; echo one > a.txt", unsafe=True)
    for _ in range(2):
        with pytest.raises(OutcomeUnknownError):
            await coder.run(folder, EDIT, LOG, unsafe=[LOG])
        assert coder.sh(folder, "cat log a.txt") == "x\none"
    await runs.resolve((await runs.waits())[0].id, **answer)
    await coder.run(folder, EDIT, LOG, unsafe=[LOG])
    assert coder.sh(folder, "cat log a.txt") == ("x\none" if "result" in answer else "x\nedited")
    assert coder.ran == [LOG] * ("retry" in answer)


async def test_ignored_files_are_left_alone_and_named(coder, caplog):
    folder = coder.folder(command="echo 'venv/' > .gitignore; echo one > a.txt; echo KEY=first > .env")
    turns = (EDIT, "mkdir venv; echo library > venv/python")
    await coder.crash(folder, *turns)
    fresh = coder.folder("fresh", "echo 'venv/' > .gitignore; echo one > a.txt; echo KEY=second > .env.local")
    await coder.run(fresh, *turns)
    assert sorted(files_in(fresh)) == [".env.local", ".gitignore", "a.txt"]
    assert "had made or changed `venv`. These are ignored" in caplog.text


async def test_file_that_the_run_has_begun_to_ignore_is_not_deleted(coder):
    await coder.crash(coder.folder(), "echo b.txt > .gitignore")
    await coder.run(fresh := coder.folder("fresh"), "echo b.txt > .gitignore")
    assert sorted(files_in(fresh)) == [".gitignore", "a.txt", "b.txt"]


async def test_pattern_that_is_added_later_keeps_a_file_from_being_restored(coder):
    await coder.crash(coder.folder(), ADD)
    await coder.run(Folder(empty := coder.top / "empty", ignore=["new/"]), ADD)
    assert sorted(files_in(empty)) == ["a.txt", "b.txt"]


async def test_killed_restore_can_be_run_again(coder, monkeypatch):
    turns = ("rm b.txt; mkdir b.txt; echo in > b.txt/c", f"{EDIT}; echo z > z.txt", COMMIT)
    await coder.crash(first := coder.repository(), *turns)
    replace, left = restore.os.replace, []

    def dying(source, target, **folders):
        if source == restore.UNFINISHED and not (left and left.pop()):
            monkeypatch.setattr(restore.os, "unlink", lambda *_, **__: None)  # A killed process cleans nothing up.
            raise OSError(28, "No space left on device")
        replace(source, target, **folders)

    clone, kills = coder.clone("second"), 0
    while True:
        left[:] = [True] * 3
        monkeypatch.setattr(restore.os, "replace", dying)
        try:
            await coder.run(clone, *turns)
            break
        except FolderError as error:
            assert re.match(rf"Cannot restore {clone}/\S+ \(No space left on device\)\. Free some", str(error))  # noqa: PT017
            kills += 1
        finally:
            monkeypatch.undo()
    assert kills > 2
    assert coder.sh(clone, "git status -s; git rev-parse HEAD") == coder.sh(first, "git rev-parse HEAD")
    assert not list(clone.rglob(restore.UNFINISHED))


async def test_file_that_changes_during_a_restore_is_left(coder, monkeypatch):
    await coder.crash(coder.folder(), EDIT)
    fresh, load = coder.folder("fresh"), restore.content.load

    async def slowly(*arguments):
        (fresh / "a.txt").write_text("typed just now")
        return await load(*arguments)

    monkeypatch.setattr(restore.content, "load", slowly)
    with pytest.raises(FolderError, match=r"a\.txt was changed while"):
        await coder.run(fresh, EDIT)
    assert files_in(fresh) == {"a.txt": (b"typed just now", False), "b.txt": (b"two\n", False)}


@pytest.mark.parametrize("other", [".", "inner", ".."])
async def test_two_live_runs_cannot_hold_one_folder(coder, other):
    folder, started, may_end = coder.folder(command="mkdir inner"), asyncio.Event(), asyncio.Event()

    async def hold():
        started.set()
        await may_end.wait()

    first = asyncio.ensure_future(coder.run(folder, hold))
    await started.wait()
    with pytest.raises(RunConflictError, match="Another live run has the folder"):
        await coder.run(folder / other, LOG, run_id="second")
    await coder.run(coder.folder("beside"), LOG, run_id="third")
    may_end.set()
    await first
    await coder.run(folder / other, LOG, run_id="second")
    assert coder.ran == [hold, LOG, LOG]


async def test_cancelled_sync_tool_keeps_the_folder_and_its_files_count(coder):
    folder, started, may_end = coder.folder(), threading.Event(), threading.Event()

    def slow():
        started.set()
        may_end.wait()
        coder.sh(folder, LOG)

    pipeline = step(slow)
    run = asyncio.ensure_future(pipeline.run({}, folder=folder, run_id="coding"))
    await asyncio.to_thread(started.wait)
    run.cancel()
    await asyncio.wait([run])
    with pytest.raises(RunConflictError):
        await coder.run(folder, run_id="other")
    may_end.set()
    await pipeline.run({}, folder=(empty := coder.top / "empty"), run_id="coding")
    assert [(one / "log").read_text() for one in (folder, empty)] == ["x\n", "x\n"]


async def test_run_that_had_a_folder_needs_it_again(coder):
    await coder.crash(coder.folder(), EDIT)
    with pytest.raises(DriftError, match="was recorded with folder="):
        await coder.run(None, EDIT)


async def test_call_that_names_the_folders_old_path_is_refused(coder):
    first = coder.folder()
    turns = (EDIT, f"echo x >> {first}/log")
    await coder.crash(first, *turns, at=2)
    with pytest.raises(DriftError, match=f"was {first}, and is now .*names the old path"):
        await coder.run(fresh := coder.folder("repo-2"), *turns)
    shutil.rmtree(first)
    first.symlink_to(fresh)
    await coder.run(fresh, *turns)
    assert coder.sh(fresh, "cat a.txt log") == "edited\nx"


async def test_rerun_takes_the_files_back_to_the_changed_step(coder):
    await coder.run(folder := coder.folder(), EDIT, LOG, ADD)
    await coder.run(folder, EDIT, LOG, on_drift="rerun", model=lambda turn: "none" if turn < 2 else "other")
    assert (coder.sh(folder, "cat a.txt log; ls"), coder.ran) == ("edited\nx\na.txt\nb.txt\nlog", [EDIT, LOG, ADD, LOG])


async def test_pipelines_step_that_raised_is_undone(coder):
    folder, failures = coder.folder(), [OSError("The network is down.")]

    def log() -> None:
        coder.sh(folder, LOG)
        if failures:
            raise failures.pop()

    pipeline = S.set(go=True) >> step(log)
    with pytest.raises(Exception, match="network"):
        await pipeline.run({}, folder=folder, run_id="coding")
    await pipeline.run({}, folder=folder, run_id="coding")
    assert (folder / "log").read_text() == "x\n"


@pytest.mark.parametrize("place", ["same", "empty"])
@pytest.mark.parametrize("inner", ["step", "run"])
async def test_calls_own_work_and_its_finished_steps_each_happen_once(coder, place, inner):
    """The call writes before and after something nested, which is replayed when the call runs again."""
    folders, crashes = [coder.folder()], [coder.Crash] * 2

    async def nested():
        coder.ran.append("nested")
        coder.sh(folders[-1], "echo inner >> log")

    async def outer():
        coder.sh(folders[-1], "mkdir clone; echo before >> log")
        await (durable_step("inner", nested) if inner == "step" else coder.run(None, nested, run_id=None))
        coder.sh(folders[-1], "echo after >> log")
        if crashes:
            raise crashes.pop()

    for number in range(2):
        with pytest.raises(coder.Crash):
            await coder.run(folders[-1], outer)
        folders += [coder.top / f"empty-{number}"] if place == "empty" else []
    await coder.run(folders[-1], outer)
    assert ((folders[-1] / "log").read_text(), coder.ran.count("nested")) == ("before\ninner\nafter\n", 1)


@pytest.mark.parametrize("other", ["other.txt", "draft.txt"])
async def test_waiting_calls_half_done_work_is_in_no_other_capture(coder, jobs, runs, other):
    folder = coder.folder()

    async def draft():
        coder.sh(folder, "echo draft >> draft.txt")
        return await ask_user("Is it good?")

    run_id = await jobs.start(lambda: coder.run(folder, [draft, f"echo other >> {other}"], run_id="coding"))
    await jobs.worker().run_due()
    (wait,) = await jobs.suspended(run_id)
    assert list((await runs.files("coding"))["turn-1/call-2"]) == [other]
    await runs.answer(wait.id, "Yes.")
    await jobs.worker().run_due()
    if other == "draft.txt":
        assert "That was changed again while the call waited" in (await runs.describe(run_id))["resume"]
        assert (folder / other).read_text() == "draft\nother\n"
    else:
        assert (await runs.result(run_id), coder.sh(folder, "cat draft.txt other.txt")) == ("done", "draft\nother")


async def test_nested_runs_own_folder_is_guarded_by_the_run_around_it(coder):
    folder = coder.folder()

    async def delegate():
        return await coder.run(folder, EDIT, run_id=None)

    await coder.crash(None, delegate)
    coder.sh(folder, "echo one > a.txt")
    with pytest.raises(DriftError, match=r"has edited `.*a\.txt`, but those edits are not there.*folder="):
        await coder.run(None, delegate)
