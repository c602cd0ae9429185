"""The files that the CLI's own tools change, with `folder=` and without."""

import shutil
import subprocess

import pytest

from flyteplugins.agents.core import DriftError, Runs
from flyteplugins.agents.core.testing import Call, World
from flyteplugins.agents.core.testing._suite.base import in_turns
from flyteplugins.agents.core.testing._suite.folders import files_in

TOOLS = ["Bash", "Edit", "Read", "Write"]
GIT = "GIT_COMMITTER_DATE=2020-01-01T00:00Z git -c user.name=test -c user.email=test@example.com"
COMMIT = f"git add -A && {GIT} commit -q --date=2020-01-01T00:00Z -m"


def sh(folder, command):
    return subprocess.run(["bash", "-c", command], cwd=folder, check=True, capture_output=True, text=True).stdout


def clone(world, name):
    if not (world.folder / "origin").exists():
        sh(world.folder, f"git init -qb main origin && cd origin && echo bug > app.py && {COMMIT} start")
    sh(world.folder, f"git clone -q origin {name}")
    return world.folder / name


def fix(folder):
    """The model names files by their whole path, as a real one does."""
    app = str(folder / "app.py")
    return [Call("Read", {"file_path": app})], [
        Call("Edit", {"file_path": app, "old_string": "bug", "new_string": "fix"})
    ]


def work_in(folder):
    files = {name: found for name, found in files_in(folder).items() if not name.startswith(".git")}
    return files, sh(folder, "git log --format=%H; git status --short")


# The command tells the world's ledger of itself when it is half done, and only goes on if it gets a receipt.
HALFWAY = (
    "exec 3<>/dev/tcp/127.0.0.1/$CONFORMANCE_LEDGER_PORT && "
    """echo '{"tool": "build", "args": {}, "pid": 0, "action": null}' >&3 && read -r receipt <&3"""
)


@pytest.mark.parametrize(
    ("place", "steps"),
    [
        ("fresh", [2, 4]),
        *(pytest.param(place, range(1, 7), marks=pytest.mark.exhaustive) for place in ("fresh", "empty", "same")),
    ],
)
async def test_built_in_tools_end_with_the_same_files(world, tmp_path, place, steps):
    ends = []
    for step in (None, *steps):
        with World(world.driver, tmp_path / str(step)) as own:
            folder = clone(own, "repo")
            own.script = in_turns(
                *fix(folder),
                [Call("Write", {"file_path": str(folder / "docs/note.md"), "content": "Fixed.\n"})],
                [Call("Bash", {"command": f"cd docs && echo one >> log && {HALFWAY} && echo two >> log"})],
                [Call("Bash", {"command": f"echo three >> {folder}/docs/log && {COMMIT} fix"})],
            )
            keywords = {"allowed_tools": TOOLS, "run_id": "coding"}
            if step:
                await own.crash(step, own.run(cwd=folder, folder=folder, **keywords))
                if place != "same":
                    shutil.rmtree(folder)
                    folder = clone(own, "elsewhere") if place == "fresh" else folder
            await own.run(cwd=folder, folder=folder, **keywords)
            ends.append(work_in(folder))
            assert (own.ran, len(own.provider.answered), own.provider.refused) == (["build"], 6, []), step
            assert ends[-1] == ends[0], step
            assert (own.folder / "repo").exists() == (folder.name == "repo")
    assert (ends[0][0]["app.py"][0], ends[0][0]["docs/log"][0]) == (b"fix\n", b"one\ntwo\nthree\n")


async def test_commands_that_the_cli_runs_side_by_side_all_finish(world):
    folder = clone(world, "repo")
    world.script = in_turns(
        [Call("Bash", {"command": command}) for command in ("sleep 1", "ls", "cat app.py", "touch new")]
    )
    await world.run(allowed_tools=TOOLS, cwd=folder, folder=folder, run_id="coding")
    assert [result.text for result in world.last.results][1:3] == ["app.py", "bug"]
    assert await Runs().files("coding") == {"turn-1/call-4": {"new": "added"}}


async def test_without_a_folder_a_missing_edit_stops_the_run(world, caplog):
    world.script = in_turns(*fix(first := clone(world, "repo")), [Call("Bash", {"command": f"{COMMIT} fix"})])
    keywords = {"allowed_tools": TOOLS, "run_id": "coding"}
    await world.crash(2, world.run(cwd=first, **keywords))
    fresh = clone(world, "fresh")
    for too_late in ({}, {"folder": fresh}, {"folder": fresh}):
        with pytest.raises(DriftError, match=rf"has edited `{fresh}/app\.py`, but those edits are not there.*folder="):
            await world.run(cwd=fresh, **keywords | too_late)
    assert len(world.provider.answered) == 2
    (first / "app.py").write_text("a better fix\n")
    await world.run(cwd=first, **keywords)
    assert "repo/app.py`, which differ now" in caplog.text


async def test_without_a_folder_an_edit_that_a_command_undid_is_not_missed(world, caplog):
    scratch = Call("Write", {"file_path": str((folder := clone(world, "repo")) / "scratch.py"), "content": "1"})
    world.script = in_turns([scratch], [Call("Bash", {"command": "rm scratch.py"})])
    keywords = {"allowed_tools": TOOLS, "cwd": folder, "run_id": "coding"}
    await world.crash(2, world.run(**keywords))
    await world.run(**keywords)
    assert (len(world.provider.answered), "has edited" in caplog.text) == (3, False)


@pytest.mark.parametrize(
    ("before", "after", "edited"),
    [
        (["Read"], "Write", True),
        pytest.param(["Write"], "Write", True, marks=pytest.mark.exhaustive),
        pytest.param(["Read", "Edit"], "Write", True, marks=pytest.mark.exhaustive),
        pytest.param(["Read"], "Edit", True, marks=pytest.mark.exhaustive),
        pytest.param(["Write", "Bash"], "Write", False, marks=pytest.mark.exhaustive),
    ],
)
async def test_resume_treats_a_file_that_changed_since_it_was_seen_as_the_cli_does(
    world, tmp_path, before, after, edited
):
    ends = []
    for crashes in (False, True):
        with World(world.driver, tmp_path / str(crashes)) as own:
            (note := own.folder / "note.txt").write_text("one\ntwo\n")
            calls = {
                "Read": Call("Read", {"file_path": str(note)}),
                "Write": Call("Write", {"file_path": str(note), "content": "one\nmine\n"}),
                "Edit": Call("Edit", {"file_path": str(note), "old_string": "one", "new_string": "1"}),
                "Bash": Call("Bash", {"command": "echo formatted >> note.txt"}),
            }
            own.script = in_turns(*([calls[name]] for name in (*before, after, "Read", "Write")))
            keywords = {"allowed_tools": TOOLS, "cwd": own.folder, "run_id": "coding"}

            def somebody_edits(_, own=own, note=note):
                if edited and own.steps == len(before):
                    note.write_text(note.read_text() + "theirs\n")

            if crashes:
                await own.crash(len(before), own.run(**keywords))
                somebody_edits(None)
            else:
                own.before_step = somebody_edits
            await own.run(**keywords)
            ends.append([result.text.replace(str(note), "") for result in own.last.results[len(before) :]])
    assert ends[1] == ends[0]
    assert ("theirs" in ends[1][1], "updated successfully" in ends[1][2]) == (edited, True)
