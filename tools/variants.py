"""Decides which conformance scenarios are `exhaustive` for a package.

The marker is applied from here and not in the suite, because other projects inherit the suite and do not have it.
As a pytest plug-in (`-p variants`), this module also adds the option that picks the generated scenarios' seeds.
"""

import pytest

# The packages for which the default tests run a scenario, or one variant of it. This overrides the rules below.
DEFAULT_FOR = {
    "test_crash_at_every_step[with_task_retries]": {"core"},
    "test_delegating_crash_at_every_step[handoff]": {"openai"},  # Core's agent has no handoffs.
    "test_delegating_crash_at_every_step[sub_agent]": {"adk", "core", "pydanticai"},
    "test_job_goes_on_if_every_stream_ends_early": {"adk", "core", "openai", "pydanticai"},
    "test_job_goes_on_if_its_provider_ignores_streams": {"adk", "core", "openai", "pydanticai"},
    "test_job_goes_on_if_its_provider_refuses_to_stream": {"adk", "core", "openai", "pydanticai"},
    "test_job_suspends_at_an_approval[in_a_sub_agent]": {"claude", "openai"},
    "test_mcp_crash_at_every_step[http]": {"adk", "core", "openai", "pydanticai"},
    "test_mcp_crash_at_every_step[stdio]": set(),  # It starts seven servers. The next scenario uses stdio too.
    "test_one_connection_and_one_listing": {"openai"},
    "test_pending_call_resumes_with_another_home_and_folder": {"claude"},  # Its CLI keeps files in both.
    "test_second_process_fails_while_the_first_lives": {"openai"},
    "test_sigkill_of_flyte_run[twice]": {"openai"},
    "test_storage_grows_linearly": {"core"},
    "test_streamed_crash_at_every_step": {"adk", "core", "openai", "pydanticai"},  # Claude's CLI always streams.
    "test_suspension_is_no_error[job]": {"adk", "pydanticai"},  # These two SDKs tell error hooks of a cancellation.
    "test_usage_has_cache_and_reasoning_tokens[run]": {"openai"},
}
# Core's own tests cover the rules of these modules with the native agent, and `DEFAULT_FOR` picks a few for the SDKs.
NOT_BY_DEFAULT = {"folders", "jobs", "spending", "suspension"}
# The packages for which a scenario runs only weekly.
SLOW_FOR = {
    "test_budget_stops_a_sub_agent[job]": {"claude"},
    "test_cancel_stops_a_live_run[tool]": {"claude"},
    "test_job_gives_the_same_results": {"claude"},
    "test_job_sleeps_without_a_process": {"claude", "core"},
    "test_job_suspends_at_an_approval[in_a_tool]": {"claude"},
    "test_job_suspends_at_an_approval[in_code_mode]": {"claude"},
    "test_job_suspends_at_the_sdks_own_flag": {"core"},
    "test_suspension_is_no_error[on_wait]": {"claude"},
    "test_other_entry_points_suspend[stream]": {"claude"},
    "test_other_entry_points_suspend[sync]": {"claude"},
    "test_suspended_job_holds_nothing": {"adk", "claude", "core", "pydanticai"},
    "test_usage_has_cache_and_reasoning_tokens[job]": {"claude"},
}

# These modules of the suite mostly test rules that live in core, so by default only core's own agent runs them.
CORES_RULES = {"binding", "deploys", "drift", "identity", "memory", "timeouts"}
# So do these scenarios from other modules.
SCENARIOS_OF_CORES_RULES = {
    "test_crash_tests_fail_without_recording",
    "test_entry_points_agree",
    "test_every_kind_of_callable_is_recorded",
    "test_export_replays_with_the_provider_stopped",
    "test_failing_approver_never_runs_the_tool",
    "test_fork_pays_only_from_its_step",
    "test_lost_task_fails_the_attempt_and_lets_others_finish",
    "test_nested_fault_fails_the_outer_attempt",
    "test_predicate_gates_some_calls",
    "test_recorded_run_is_shown_with_its_sub_agent",
    "test_replayed_steps_are_marked",
    "test_report_shows_steps_and_keeps_text_as_text",
    "test_run_waits_for_the_command_that_it_prints",
    "test_snippet_calls_mcp_and_the_sdks_own_tools",
    "test_snippet_from_a_sync_entry_point",
    "test_sub_agents_provider_error_fails_the_attempt",
    "test_tool_of_the_same_name_keeps_its_own_on_replay",
    "test_unstorable_result_is_named_and_not_repeated",
}

# The generated scenarios that run by default, with their seeds. The other seeds are exhaustive.
QUICK_SEEDS = {
    "test_generated_agent[1]": {"adk", "core", "openai", "pydanticai"},
    "test_generated_agent[3]": {"adk", "core", "openai", "pydanticai"},
    "test_generated_callers[2]": {"core", "openai", "pydanticai"},
    "test_generated_gate_deploy[2]": {"core"},
    "test_generated_pipeline_deploy[1]": {"core"},
    "test_generated_secret_deploy[1]": {"core"},
    "test_generated_tool_deploy[1]": {"core"},
}

# Tests outside the suite.
OTHER_TESTS = {
    "test_edit_in_place_through_to_dict_or_in_a_snippet_is_restored[set first]",
    "test_every_format_replays[adk]",
    "test_every_format_replays[claude]",
    "test_every_format_replays[core]",
    "test_every_format_replays[pydanticai]",
    "test_killed_migration_loses_nothing[17-objects]",
    "test_session_ends_as_in_the_bare_sdk[Runner.run-compacting, in memory]",
    "test_twenty_processes_leave_twenty_whole_exchanges",
}


def is_exhaustive(*, package: str, module: str, name: str, first_variant: bool) -> bool:
    """Whether the default tests leave out the scenario `name`, from the suite's `module`, for this package.

    Core's own agent runs every variant of a scenario, and an adapter runs the first.
    """
    if module == "generated":
        return package not in QUICK_SEEDS.get(name, ())
    if module == "entries":
        return not (first_variant and name.startswith(("test_entry_is_like_the_bare_sdk", "test_entry_suspends_its")))
    if name in DEFAULT_FOR:
        return package not in DEFAULT_FOR[name]
    if module in NOT_BY_DEFAULT:
        return True
    if package != "core" and (module in CORES_RULES or name.partition("[")[0] in SCENARIOS_OF_CORES_RULES):
        return True
    return package != "core" and not first_variant


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--seeds", type=_seeds, help="The seeds of the generated scenarios: one, or a range such as 5-20.")


def _seeds(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)
