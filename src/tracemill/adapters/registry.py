"""Lists the adapters in the order in which they are asked about a file."""

from collections import defaultdict
from collections.abc import Set
from functools import cache
from importlib import import_module

from tracemill.adapters.base import Adapter
from tracemill.errors import TracemillError
from tracemill.options.plugins import adapter_entry_points

# The first to recognise a file gets it, so a format comes before any looser one that would also take its files.
_BUILT_IN = (
    "rl.recorded",
    "rl.trl",
    "rl.art",
    "rl.areal",
    "rl.verl",
    "rl.skyrl",
    "rl.nemo_gym",
    "rl.nemo_rl",
    "rl.token_rows",
    "rl.verifiers",
    "arbor",
    "evals.harbor",
    "evals.inspect",
    "sessions.claude_code",
    "sessions.codex",
    "sessions.pi",
    "sessions.opencode",
    "sessions.gemini_cli",
    "sessions.openhands",
    "calls.openhands",
    "calls.batch",
    "calls.call_log",
    "chats.mini_swe_agent",
    "chats.swe_agent",
    "evals.tau_bench",
    "chats.hermes",
    "chats.dataclaw",
    "chats",
    "calls.langfuse",
    "calls.otel",
    "arbor.walltime",
)


@cache
def adapters() -> dict[str, Adapter]:
    """Returns the adapters by name. Other packages' come first, so that they can claim a built-in format's dialect."""
    found: dict[str, Adapter] = {}
    for entry in adapter_entry_points():
        try:
            adapter = entry.load()
            if not isinstance(adapter, Adapter):
                raise TypeError("it is not a tracemill.adapters.Adapter")
        except Exception as error:
            raise TracemillError(
                f"the adapter {entry.value} cannot be loaded: {error}. Mend or uninstall its package."
            ) from error
        found[adapter.name] = adapter
    for module in _BUILT_IN:
        adapter = import_module(f"tracemill.adapters.{module}").ADAPTER
        found.setdefault(adapter.name, adapter)
    return found


def candidates(keys: Set[str]) -> list[Adapter]:
    """Returns the adapters that might claim a file with these keys, in order. The others cost it no time."""
    ordered, places = _index()
    found = {place for key in (None, *keys) for place in places.get(key, ())}
    return [ordered[place] for place in sorted(found)]


@cache
def _index() -> tuple[list[Adapter], dict[str | None, list[int]]]:
    """Returns the adapters in order, and for each key the places of those that name it. None stands for no key."""
    ordered = list(adapters().values())
    places: dict[str | None, list[int]] = defaultdict(list)
    for place, adapter in enumerate(ordered):
        for key in adapter.keys or [None]:
            places[key].append(place)
    return ordered, places
