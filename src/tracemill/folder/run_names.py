"""Says which files make one run, and tells runs of one name apart by the folders that they lie in."""

from collections import Counter, defaultdict
from collections.abc import Iterable

# The formats that a recorder writes. Those in one folder are one run, with the id and format of the first.
RECORDED_FORMATS = ("rollouts", "verifiers", "arbor", "walltime")


def distinct_names(runs: Iterable[tuple[str, str, str]]) -> dict[str, str]:
    """Returns a name for each `run_id`, name and path. Namesakes get as many folders as it takes to tell them apart."""
    namesakes: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for run_id, name, path in runs:
        name = own_name(name, path).removesuffix(f" ({run_id})")
        namesakes[name][run_id] = _folders(name, path)
    names: dict[str, str] = {}
    for name, folders in namesakes.items():
        places, depth = len(set(map(tuple, folders.values()))), 0
        while True:
            found = {run: "/".join([*own[max(0, len(own) - depth) :], name]) for run, own in folders.items()}
            if len(uses := Counter(found.values())) == places:
                break
            depth += 1
        names |= {run: text if uses[text] == 1 else f"{text} ({run})" for run, text in found.items()}
    return names


def own_name(name: str, path: str | None) -> str:
    """Returns a name without the folders that `distinct_names` put before it."""
    if path and "/" in name:
        parts = path.split("/")
        for start in range(len(parts)):
            for folders in (parts[start:], parts[start:-1]):
                if folders and name.startswith(prefix := "/".join(folders) + "/"):
                    return name.removeprefix(prefix)
    return name


def _folders(name: str, path: str) -> list[str]:
    """Returns the parts of a run's path that its name does not say."""
    parts = path.split("/")
    return parts[:-1] if parts[-1] == name else parts
