"""Turns logged tool definitions into the `tools` column. `model/tool.py` parses that column."""

from typing import Any

from tracemill.errors import BadRecord
from tracemill.model.fields import expect
from tracemill.model.jsontext import dumps_or_none, loads
from tracemill.model.tool import without_connection


def tools_text(logged: Any) -> str | None:
    """Returns the `tools` column for one definition or a list of them. The list or each entry may be JSON text."""
    if not logged:
        return None
    try:
        tools = loads(logged) if type(logged) is str and logged.strip() else logged
        listed = [tools] if type(tools) is dict else expect(tools, list, "it")
        decoded = [loads(tool) if type(tool) is str else tool for tool in listed]
        return dumps_or_none([without_connection(tool) for tool in decoded])
    except BadRecord as error:
        raise BadRecord(f"`tools`: {error}") from None
