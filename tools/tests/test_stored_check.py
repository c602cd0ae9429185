"""The check of the stored archives fails when it should."""

import shutil

import pytest
from stored import scenario
from stored import test_stored as checks

from flyteplugins.agents.core.testing import World


@pytest.fixture
def unpacked(tmp_path):
    shutil.unpack_archive(scenario.FOLDER / "format-1/core-cases.zip", tmp_path / "archive")
    return tmp_path / "archive"


async def test_runs_that_are_no_longer_found_fail_the_check(unpacked, monkeypatch):
    run = World.run

    def with_another_identity(world, prompt, **keywords):
        context = {**keywords.get("tool_context", {}), "counts_now": True}
        return run(world, prompt, **keywords | {"tool_context": context})

    monkeypatch.setattr(World, "run", with_another_identity)
    with pytest.raises(AssertionError, match="did not resume where they stopped"):
        await checks.check_store("core", unpacked, "sqlite")


async def test_lost_records_fail_the_check(unpacked):
    shutil.rmtree(next((unpacked / "objects/store/runs").iterdir()))
    with pytest.raises(AssertionError):
        await checks.check_store("core", unpacked, "objects")


async def test_damaged_export_fails_the_check(unpacked):
    export = unpacked / "sqlite/approvals.jsonl"
    export.write_text(export.read_text().replace("denied", "dented"))
    with pytest.raises(AssertionError, match=r"approvals\.jsonl"):
        await checks.check_imports("core", unpacked, "sqlite", [export])
