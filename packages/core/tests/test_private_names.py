import dataclasses

import pytest

from flyteplugins.agents.core.adapter import private_names


@dataclasses.dataclass
class Loop:
    _declared: int

    def start(self):
        self._assigned = 1


def test_names_that_exist_pass_and_one_that_has_gone_is_named():
    with private_names("flyte", adapter="core") as require:
        require(Loop, "start", "_declared", "_assigned")
    with (
        pytest.raises(ImportError, match=r'with flyte \d.*`Loop._turn` has gone.*pip install "flyte[<>=]'),
        private_names("flyte", adapter="core") as require,
    ):
        require(Loop, "start", "_turn")


def test_import_that_fails_says_what_to_install():
    with pytest.raises(ImportError, match=r"_no_such_name.*pip install"), private_names("flyte", adapter="core"):
        from flyte import _no_such_name  # noqa: F401
