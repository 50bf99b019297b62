"""Decides which files make up a trial, and which trajectories outside any trial belong together.

A trajectory may name other files: its continuation and its subagents. Files are grouped on every rebuild but
recognised only once, so those names are found on recognition and kept in the file's `details`.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from tracemill.adapters.base import Recognised, Skip, Unit
from tracemill.adapters.codex_header import header_of
from tracemill.errors import BadRecord
from tracemill.model.jsontext import loads
from tracemill.reading.files import BLOCK, SourceFile
from tracemill.reading.listing import Listing

_AGENT_FOLDER = re.compile(r"(.+?)(/steps/[^/]+)?/agent")
_INSIDE_TRIAL = re.compile(r"(?:steps/([^/]+)/)?(agent|user-agent|verifier|artifacts)/.+")
_OWN_FILE = re.compile(r"(config|lock|results?)(\.\w+)?\.json|(job|trial)\.log|exception\.txt")
_RESULTS = ("result.json", "results.json")
_REWARDS = ("verifier/reward.json", "verifier/reward.txt")

# The files of one step of a trial by their purpose: `agent`, `user-agent`, `native`, `rollout` or `reward`.
StepFiles = dict[str, list[SourceFile]]

_TRAJECTORY = "trajectory"
_LINK = re.compile(rb'"(?:trajectory_path|continued_trajectory_ref)"\s*:\s*("(?:[^"\\]|\\.){1,1024}")')
# How much of one block is searched again with the next, so that a link across the two is found.
_OVERLAP = 4096


def group(files: Sequence[SourceFile], listing: Listing) -> Iterator[Unit | Skip]:
    """Yields a unit for each trial and for each set of linked trajectories, and skips the other files of a job."""
    trials = dict.fromkeys(folder for file in files if (folder := _trial_folder(file, listing)))
    taken: set[str] = set()
    for folder in trials:
        yield from _group_trial(folder, listing, taken)
    for job in dict.fromkeys(folder.rpartition("/")[0] for folder in trials):
        for file in listing.below(job):
            if file.folder == job and file.format is None and _OWN_FILE.fullmatch(file.name):
                yield Skip(file, "the settings, totals or log of a Harbor job")
    for file in files:
        if file.kind in ("lines", "array") and file.path not in taken:
            yield Unit([file], split="lines" if file.kind == "lines" else None)
    loose = [file for file in files if is_trajectory(file) and file.path not in taken]
    named = {other.path for file in loose for other in linked_to(file, listing)}
    # A file that no other names comes first, so that it leads its unit.
    for file in sorted(loose, key=lambda file: file.path in named):
        if family := with_linked([file], listing, taken):
            yield Unit(family)


def _trial_folder(file: SourceFile, listing: Listing) -> str | None:
    """Returns the folder of the trial whose result or trajectory this file is, or None."""
    if file.kind == "trial":
        return file.folder if file.name in _RESULTS else None
    inside = _AGENT_FOLDER.fullmatch(file.folder)
    # A trial that is still running, or was killed, has no result yet.
    if inside and is_trajectory(file) and _first_found(listing, inside[1], (*_RESULTS, *_REWARDS, "trial.log")):
        return inside[1]
    return None


def _first_found(listing: Listing, folder: str, places: Sequence[str]) -> SourceFile | None:
    """Returns the first of these files that exists. It counts even if it is too damaged to recognise."""
    found = (listing.find(folder, place) for place in places)
    return next((file for file in found if file and file.format in (None, "atif")), None)


def _group_trial(folder: str, listing: Listing, taken: set[str]) -> Iterator[Unit | Skip]:
    """Yields a trial's unit, and a `Skip` for each of its other files. `taken` gains what no other unit may use."""
    below = [(file, _INSIDE_TRIAL.fullmatch(file.path, len(folder) + 1)) for file in listing.below(folder)]
    by_step: dict[str, list[tuple[SourceFile, str]]] = {"": []}
    for file, inside in below:
        if inside:
            by_step.setdefault(inside[1] or "", []).append((file, inside[2]))
    steps = {
        step: _step_files(f"{folder}/steps/{step}" if step else folder, listed, listing, taken)
        for step, listed in by_step.items()
    }
    # For each file of the unit: its step, which is empty in a task without steps, and its purpose.
    places = [(file, step, use) for step, uses in steps.items() for use, files in uses.items() for file in files]
    if result := _first_found(listing, folder, _RESULTS):
        places.insert(0, (result, "", "result"))
    if not places:
        return
    used = {file.path for file, _, _ in places}
    yield Unit([file for file, _, _ in places], {"trial": folder, "places": [place[1:] for place in places]})
    for file, inside in below:
        if file.path in used:
            continue
        if inside:
            uses = steps[inside[1] or ""]
            # Where nothing else tells what the agent did, its log is left to the adapter that knows it.
            is_known = file.format is None or inside[2] != "agent" or bool(uses["agent"] or uses["native"])
        else:
            is_known = file.folder == folder and bool(_OWN_FILE.fullmatch(file.name))
        if is_known:
            taken.add(file.path)
            is_copy = inside and inside[2] == "agent" and file.format
            yield Skip(file, "a second log of a Harbor trial" if is_copy else "a side file of a Harbor trial")


def _step_files(folder: str, listed: list[tuple[SourceFile, str]], listing: Listing, taken: set[str]) -> StepFiles:
    """Sorts the files of one step by purpose. `listed` has each with the name of its folder, such as `agent`."""

    def trajectories(side: str) -> list[SourceFile]:
        main = _first_found(listing, folder, [f"{side}/trajectory.json"])
        rest = [file for file, place in listed if place == side and is_trajectory(file)]
        return with_linked([main, *rest] if main else rest, listing, taken)

    # Harbor's conversion of a Claude Code session loses rewinds and empty results, so the session itself is read.
    logs = [file for file, place in listed if place == "agent" and "/tool-results/" not in file.path]
    native = [file for file in logs if file.format == "claude-code" and not file.name.endswith(".meta.json")]
    if native:
        native += [file for file in logs if file.name.endswith(".meta.json")]
    converted = [] if native else trajectories("agent")
    rollouts = [] if native else [file for file in logs if file.format == "codex"]
    reward = _first_found(listing, folder, _REWARDS)
    return {
        "native": native if converted else native or rollouts,
        # Harbor's conversion of a Codex rollout leaves out the system prompt.
        "rollout": [file for file in rollouts if not header_of(file).subagent] if converted else [],
        "agent": converted,
        "user-agent": trajectories("user-agent"),
        "reward": [reward] if reward else [],
    }


def recognise_trajectory(file: SourceFile) -> Recognised:
    """Returns the kind of a trajectory, with one line of `details` for each path that it names."""
    return Recognised(_TRAJECTORY, "\n".join(_paths_named_in(file)))


def _paths_named_in(file: SourceFile) -> list[str]:
    """Searches a file for links, without parsing it."""
    names: dict[str, None] = {}
    with suppress(BadRecord), file.open() as stream:
        text = b""
        while block := stream.read(BLOCK):
            text = text[-_OVERLAP:] + block
            if b"trajectory_" in text:
                names.update(dict.fromkeys(map(loads, _LINK.findall(text))))
    return list(names)


def is_trajectory(file: SourceFile) -> bool:
    return file.format == "atif" and file.kind == _TRAJECTORY


def linked_to(file: SourceFile, listing: Listing) -> list[SourceFile]:
    """Returns the trajectories that a file names."""
    # A file that was not among the sources, or is too damaged to recognise, has no details yet.
    names = file.details.split("\n") if file.kind else _paths_named_in(file)
    found = (listing.find_named_in_log(file.folder, name) for name in names if name)
    return [other for other in found if other and (other.format is None or is_trajectory(other))]


def with_linked(files: Iterable[SourceFile], listing: Listing, taken: set[str]) -> list[SourceFile]:
    """Returns these files and all that they lead to, except those in `taken`, and adds them to `taken`."""
    found, waiting = [], list(files)
    for file in waiting:
        if file.path not in taken:
            taken.add(file.path)
            found.append(file)
            waiting += linked_to(file, listing)
    return found


def address(file: SourceFile, named: str | None = None) -> str:
    """Returns the path by which links know a file, or the file that it names. Later compression does not change it."""
    return posixpath.normpath(posixpath.join(file.folder, re.sub(r"\.(gz|zst|zstd)$", "", named or file.name)))
