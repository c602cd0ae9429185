import re
import runpy
import types
from pathlib import Path

from flyteplugins.agents.core.testing import World

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def test_support_table_is_current():
    table = runpy.run_path(str(ROOT / "tools/support_table.py"))
    assert table["PAGE"].read_text() == table["render"](), "Run: tools/uv run tools/support_table.py"


async def test_the_example_adapter_survives_a_crash_at_every_step(tmp_path):
    adapter = types.ModuleType("tiny")
    exec(examples("docs/adapters.md")[0], vars(adapter))
    driver = types.SimpleNamespace(adapter=adapter, model_names=["gpt-5"], built=lambda model: {"model": model})
    for step in range(9):
        with World(driver, tmp_path / str(step)) as world:
            await world.crash(step, world.run(run_id="order-42"))
            await world.run(run_id="order-42", on_drift="raise")
            assert (len(world.provider.answered), world.ran) == (5, ["lookup", "reserve", "refund", "notify"])
