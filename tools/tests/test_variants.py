"""The default tests cover what docs/maintaining.md says that they do."""

import pytest
from release import NAMES
from variants import DEFAULT_FOR, SCENARIOS_OF_CORES_RULES, SLOW_FOR, is_exhaustive

from flyteplugins.agents.core.testing import ConformanceSuite


def test_table_names_real_scenarios_and_packages():
    names = [*DEFAULT_FOR, *SLOW_FOR, *SCENARIOS_OF_CORES_RULES]
    assert [name for name in names if not hasattr(ConformanceSuite, name.partition("[")[0])] == []
    assert set().union(*DEFAULT_FOR.values(), *SLOW_FOR.values()) <= set(NAMES)


def test_no_scenario_is_left_out_for_every_package():
    covered = {name.partition("[")[0] for name, packages in DEFAULT_FOR.items() if packages}
    assert covered == {name.partition("[")[0] for name in DEFAULT_FOR}


@pytest.mark.parametrize("package", NAMES)
@pytest.mark.parametrize(
    "name", ["test_crash_at_every_step[with_run_id]", "test_sigkill_then_another_hash_seed_and_date"]
)
def test_every_package_is_crashed_by_default(package, name):
    assert not is_exhaustive(package=package, module="crashes", name=name, first_variant=True)
