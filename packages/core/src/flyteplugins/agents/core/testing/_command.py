"""`flyte agents`, run in this process."""

from click.testing import CliRunner

from .._cli import agents


def run(*arguments: str) -> str:
    result = CliRunner().invoke(agents, arguments, catch_exceptions=False)
    if result.exit_code:
        raise AssertionError(result.output)
    return result.stdout
