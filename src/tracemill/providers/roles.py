"""The one table of the names that providers and data sets give to the four roles."""

from typing import Any

from tracemill.errors import BadRecord
from tracemill.model.message import Role

_SPELLINGS: dict[Role, str] = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt model bot ai bard bing",
    "tool": "tool function observation ipython tool_response function_response environment",
}
ROLES = {name: role for role, names in _SPELLINGS.items() for name in names.split()}


def find_role(name: Any) -> Role | None:
    """Returns the role that a name stands for, whatever its case, or None if it is unknown."""
    if type(name) is not str:
        return None
    return ROLES.get(name) or ROLES.get(name.strip().lower().replace("-", "_"))


def role_of(name: Any) -> Role:
    """Returns the role that a name stands for. Raises `BadRecord` if it is unknown."""
    role = find_role(name)
    if role is None:
        raise BadRecord(f"a message has the unknown role {name!r:.40}")
    return role
