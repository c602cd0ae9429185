"""A repository comes back as the run left it, and nobody else's commit is taken from it."""

import asyncio
import random

import pytest

from flyteplugins.agents.core import DriftError, Runs
from flyteplugins.agents.core.testing._suite.folders import files_in

FIX = "git checkout -qb fix; echo fix > a.txt; git commit -qam fix"
MINE = "echo mine > mine.txt; git add mine.txt; git commit -qm mine"
STATE = (
    "git fsck --no-dangling --no-reflogs && git for-each-ref refs/heads refs/tags && git stash list --format=%H"
    " && git status -s && git rev-parse HEAD && git branch --show-current"
)
PACKINGS = pytest.mark.parametrize("packing", [":", "git gc -q"])


@PACKINGS
@pytest.mark.parametrize("extra", [":", "echo ci > job.txt; echo job.txt >> .git/info/exclude"])
async def test_clone_gets_what_no_file_shows(coder, packing, extra):
    work = (
        f"{FIX}; git tag v1; git checkout -q main; echo wip > b.txt; git stash -q; git rm -q --cached b.txt; {packing}"
    )
    await coder.crash(first := coder.repository(), work)
    coder.sh(clone := coder.clone("second"), extra)
    await coder.run(clone, work)
    assert coder.sh(clone, STATE) == coder.sh(first, STATE)


@PACKINGS
async def test_clone_keeps_its_own_refs_and_loses_those_that_the_run_deleted(coder, runs, caplog, packing):
    work = f"{FIX}; git branch -qD main; {packing}"
    await coder.crash(coder.repository(), work)
    coder.sh(coder.top / "origin", "git branch other")
    coder.sh(clone := coder.clone("second"), f"git checkout -qb mine; {MINE}; git tag -am v9 v9; git checkout -q main")
    coder.sh(clone, packing)
    await coder.run(clone, work)
    names = coder.sh(clone, "git fsck --no-dangling && git for-each-ref --format='%(refname:lstrip=2)'").split()
    assert names == ["fix", "mine", "origin/HEAD", "origin/main", "origin/other", "v9"]
    assert (caplog.text, (await runs.prune()).runs) == ("", ["coding"])


@PACKINGS
@pytest.mark.parametrize("has_finished", [False, True])
async def test_persons_commit_on_the_runs_branch_stays(coder, caplog, packing, has_finished):
    await (coder.run if has_finished else coder.crash)(folder := coder.repository(), FIX)
    coder.sh(folder, f"{MINE}; git checkout -q main; {packing}")
    before = files_in(folder)
    if has_finished:
        await coder.run(folder, FIX)
        assert "is left as it is: `.git/refs/heads/fix`" in caplog.text
    else:
        with pytest.raises(DriftError, match=r"`\.git/refs/heads/fix`\. Nothing was touched"):
            await coder.run(folder, FIX)
    assert files_in(folder) == before


async def test_clone_that_is_pinned_to_the_first_commit_resumes(coder, caplog):
    work = "echo fix > a.txt; git commit -qam fix"
    await coder.crash(first := coder.repository(), work)
    coder.sh(coder.top / "origin", MINE)
    coder.sh(clone := coder.clone("second"), "git checkout -q HEAD~")
    await coder.run(clone, work)
    assert coder.sh(clone, STATE) == coder.sh(first, STATE)
    assert coder.sh(clone, "git log -1 --format=%s origin/main") == "mine"
    assert "overwrites or deletes `.git/refs/heads/main`" in caplog.text


async def test_newer_checkout_within_the_folder_is_not_touched(coder):
    coder.repository()
    clone, work = "git clone -q ../origin inner", "cd inner; echo fix > a.txt; git commit -qam fix"
    await coder.crash(coder.folder("first", clone), work)
    coder.sh(coder.top / "origin", "git commit -q --allow-empty -m newer")
    with pytest.raises(DriftError, match=r"`inner/\.git/refs/heads/main`"):
        await coder.run(coder.folder("second", clone), work)


async def test_commit_to_a_repository_around_the_folder_is_not_lost_silently(coder):
    work = "echo fix > c.txt; git add .; git commit -qm fix"
    (first := coder.repository() / "part").mkdir()
    await coder.crash(first, work)
    with pytest.raises(DriftError, match="the HEAD commit of the repository around the folder"):
        await coder.run(coder.clone("second") / "part", work)
    coder.sh(first, "git commit -q --allow-empty -m later")
    await coder.run(first, work, on_drift="raise")
    assert coder.ran == [work]


@pytest.mark.parametrize("name", ["config", "hooks", "logs", "refs"])
async def test_submodule_may_have_any_name(coder, name):
    folder = coder.repository()
    coder.sh(folder, f"git -c protocol.file.allow=always submodule -q add {coder.top}/origin {name}")
    coder.sh(folder / name, "git config http.token SECRET; echo SECRET > $(git rev-parse --git-dir)/hooks/pre-push")
    await coder.run(folder, f"cd {name}; {MINE}")
    await Runs().write_files("coding", written := coder.top / "written")
    assert coder.sh(written / name, "git log -1 --format=%s; grep -r SECRET .. || true") == "mine"


@pytest.mark.parametrize("options", ["", "--object-format=sha256"])
async def test_gitignore_has_no_say_over_tracked_files(coder, runs, options):
    start = "printf '*.lock\\nbuilt/\\n' > .gitignore; mkdir built; touch a.lock b.lock built/kept built/other new.txt"
    folder = coder.folder(command=f"git init -q {options}; {start}; git add -f a.lock built/kept; git commit -qm one")
    turns = ("sleep 0.03; echo 1 | tee *.lock built/*", "git add -f b.lock new.txt; echo new.txt >> .gitignore")
    await coder.run(folder, *turns)
    assert await runs.files("coding") == {
        "turn-1/call-1": {"a.lock": "changed", "built/kept": "changed"},
        "turn-2/call-1": {".gitignore": "changed", "b.lock": "added"},
    }
    await coder.run(empty := coder.top / "empty", *turns)
    assert coder.sh(empty, "ls * -d built/*").split() == ["a.lock", "b.lock", "built", "built/kept", "new.txt"]
    assert coder.sh(empty, STATE) == coder.sh(folder, STATE)


async def test_clone_gets_the_untracked_files_of_a_run_that_has_only_read(coder):
    (folder := coder.repository()).joinpath("task.md").write_text("Fix it.")
    await coder.crash(folder, "cat task.md")
    await coder.run(clone := coder.clone("second"), "cat task.md", on_drift="raise")
    assert (clone / "task.md").read_text() == "Fix it."


async def test_interrupted_git_init_is_rolled_back(coder):
    work = "sleep 0.03; echo x >> log; git init -q; git add log; git commit -qm one"
    await coder.interrupt(folder := coder.folder(command=":"), doing=work)
    await coder.run(folder, work)
    assert coder.sh(folder, "cat log; git log --format=%s") == "x\none"


async def test_index_is_rolled_back_although_somebody_has_looked(coder):
    await coder.interrupt(folder := coder.repository(), doing="git rm -q a.txt")
    coder.sh(folder, "touch b.txt; git status")
    await coder.run(folder, "git rm -q a.txt")
    assert coder.sh(folder, "git status -s") == "D  a.txt"


async def test_rollback_of_a_call_without_git_leaves_what_a_person_has_staged(coder):
    await coder.interrupt(folder := coder.repository(), doing="echo x >> a.txt")
    coder.sh(folder, "echo mine > b.txt; git add b.txt")
    await coder.run(folder, "echo x >> a.txt")
    assert coder.sh(folder, "git diff --cached --name-only") == "b.txt"


async def test_renamed_branch_comes_back_although_somebody_has_made_another(coder):
    coder.sh(folder := coder.repository(), "git branch old")
    await coder.interrupt(folder, doing="git branch -m old new")
    coder.sh(folder, "git branch mine")
    await coder.run(folder, "git branch -m old new")
    assert coder.sh(folder, "git branch --format='%(refname:short)'").split() == ["main", "mine", "new"]


async def test_branch_that_was_packed_after_the_crash_is_named(coder, caplog):
    await coder.interrupt(folder := coder.repository(), doing=f"{FIX}; git checkout -q main")
    coder.sh(folder, "git gc -q")
    await coder.run(folder, ":")
    assert "`.git/refs/heads/fix`. These were left as they are" in caplog.text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("git branch fix/mine", "refs/heads/fix/mine"),
        (f"git checkout -qb mine; {MINE}; git checkout -q main; git merge -s ours --no-commit mine", "MERGE_HEAD"),
    ],
)
async def test_clone_with_a_persons_work_in_the_way_is_not_touched(coder, change, named):
    await coder.crash(coder.repository(), FIX)
    coder.sh(clone := coder.clone("second"), change)
    before = files_in(clone)
    with pytest.raises(DriftError, match=rf"`\.git/{named}`\. Nothing was touched"):
        await coder.run(clone, FIX)
    assert files_in(clone) == before


async def test_worktree_within_the_folder_moves_with_it(coder):
    turns = ("git worktree add -q inner -b fix", f"cd inner; {MINE}")
    await coder.crash(first := coder.repository(), *turns, at=2)
    await coder.run(clone := coder.clone("second"), *turns)
    assert [coder.sh(one, "git log -1 --format=%s fix") for one in (first, clone)] == ["one", "mine"]
    assert str(first) not in coder.sh(clone, "git worktree list")


COMMANDS = [
    *["echo {n} >> a.txt", "mkdir -p d; echo {n} > d/{n}; git add d", "git commit -qam {n}"] * 2,
    *("git checkout -qb {branch}", "git checkout -q {branch}", "git checkout -q --detach", "git branch -qD {branch}"),
    *("git stash -q", "git stash pop -q", "git tag -am {n} v{n}", "git gc -q", "git pack-refs --all"),
    *("git mv d e{n}", "git rm -q --cached b.txt", "git reset -q --hard HEAD~", "git merge -q {branch}"),
]


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(2, 20))])
async def test_random_git_work_ends_as_if_it_was_never_interrupted(coder, seed):
    chance = random.Random(seed)

    def command():
        return chance.choice(COMMANDS).format(n=chance.randrange(10**6), branch=chance.choice(["main", "x", "y/z"]))

    turns = ["; ".join([command(), command(), command(), "true"]) for _ in range(6)]
    coder.sh(model := coder.repository(), "; ".join(turns))
    folder = coder.clone("first")
    await asyncio.sleep(0.03)  # File times are coarse.
    for done in sorted(chance.sample(range(len(turns)), 4)):
        await coder.interrupt(folder, *turns[:done], doing=turns[done])
        name = f"after-{done}"
        folder = chance.choice([lambda _, same=folder: same, coder.clone, lambda name: coder.top / name])(name)
    await coder.run(folder, *turns)
    assert coder.sh(folder, STATE) == coder.sh(model, STATE), turns
    assert coder.sh(folder, "grep -r '' . --exclude-dir=.git | sort") == coder.sh(
        model, "grep -r '' . --exclude-dir=.git | sort"
    )
