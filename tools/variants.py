"""Decides which conformance scenarios are `exhaustive` for an adapter.

The marker is applied from here and not in the suite, because other projects inherit the suite and do not have it.
"""

# Scenarios that take seconds and depend little on the SDK. The default tests run each for this package alone.
ONLY_FOR = {
    "test_storage_grows_linearly": "core",
    "test_sigkill_of_flyte_run[twice]": "openai",
    "test_mcp_crash_at_every_step[stdio]": "openai",
    "test_second_process_fails_while_the_first_lives": "openai",
    "test_pending_call_resumes_with_another_home_and_folder": "claude",  # Its CLI keeps files in both.
}

# Each Claude run starts the CLI, which costs ten times a run of another SDK. So by default Claude runs only the first
# variant of a scenario, and none of the scenarios in these modules, which test rules that live in core.
NOT_FOR_CLAUDE = {"binding", "drift", "identity"}


def is_exhaustive(*, package: str, module: str, name: str, first_variant: bool) -> bool:
    """Whether the default tests leave out the scenario `name`, from the suite's `module`, for this package."""
    if name in ONLY_FOR:
        return package != ONLY_FOR[name]
    return package == "claude" and (module in NOT_FOR_CLAUDE or not first_variant)
