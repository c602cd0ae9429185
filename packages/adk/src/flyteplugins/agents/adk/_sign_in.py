"""Under `run_agent`, refuse a declared sign-in before the first model call, since the caller could not answer it."""

from collections.abc import Iterator, Mapping

from google.adk.auth import AuthConfig, AuthCredentialTypes, AuthHandler
from google.adk.auth.auth_schemes import CustomAuthScheme
from google.adk.sessions import State
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import BaseNode, FunctionNode

from . import _refusals, _sdk

_EARLY_CALLBACKS = ("before_agent_callback", "before_model_callback", "before_tool_callback")


def check_declared(root: BaseNode, state: Mapping[str, object]) -> None:
    """Raise if a tool, a toolset or a node declares a credential that nothing supplies.

    A callback may supply one as the run goes, so an agent that has one is refused only when it asks.
    """
    nodes = list(_refusals.reachable_agents(root))
    if any(getattr(node, name, None) for node in nodes for name in _EARLY_CALLBACKS):
        return
    for node in nodes:
        for name, config in _declared(node):
            if config and _needs_person(config) and not AuthHandler(config).has_auth_response(State(dict(state), {})):
                raise _refusals.sign_in_error(name)


def _declared(node: BaseNode) -> Iterator[tuple[str, AuthConfig | None]]:
    if isinstance(node, FunctionNode):
        yield node.name, node.auth_config
    for tool in _refusals.tools_of(node):
        if isinstance(tool, BaseToolset):
            yield type(tool).__name__, tool.get_auth_config()
        elif isinstance(tool, BaseTool):
            yield tool.name, _sdk.auth_config_of(tool)


def _needs_person(config: AuthConfig) -> bool:
    if isinstance(config.auth_scheme, CustomAuthScheme) or config.exchanged_auth_credential:
        return False
    if (given := config.raw_auth_credential) is None:
        return True
    is_oauth = given.auth_type in (AuthCredentialTypes.OAUTH2, AuthCredentialTypes.OPEN_ID_CONNECT)
    has_token = given.oauth2 and (given.oauth2.access_token or given.oauth2.refresh_token)
    return is_oauth and not (has_token or _sdk.signs_in_as_client(config))
