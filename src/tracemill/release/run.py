"""Runs a release from end to end: checks the request, runs the stages, and commits the folder or refuses to."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from tracemill import storage
from tracemill.engine.commit.workspace import Workspace, open_workspace
from tracemill.engine.runner import Runner
from tracemill.engine.tasks import Progress
from tracemill.errors import TracemillError
from tracemill.folder.manifest import NAME, Manifest, encode_manifest, files_of, one_build, read_manifest
from tracemill.options import Options
from tracemill.options.release import ReleaseOptions
from tracemill.pipeline.build import open_executor
from tracemill.release.leftovers import Leftover
from tracemill.release.preflight import prepare
from tracemill.release.redaction.folding import folded


class Outcome(NamedTuple):
    """What a release reports to its caller."""

    # After a dry run, the manifest that the release would have, without `files`.
    manifest: Manifest
    # The private review file, and how many findings it lists.
    review: str
    findings: int
    warnings: list[str]
    # After a dry run, the most suspicious strings that would be published.
    leftovers: Sequence[Leftover] = ()


def run_release(out: str, public: str | None, options: ReleaseOptions, progress: Progress | None = None) -> Outcome:
    """Releases the built folder `out` to `public`. If it raises, `public` is as it was."""
    folder = storage.absolute(out)
    built = read_manifest(folder)
    if built["kind"] != "build":
        raise TracemillError(f"{out} is already a release. Release from the built folder.")
    plan = prepare(out, public, options)
    _check_split_names(built, [entry.text for entry in plan.listed] + plan.given)
    from tracemill.release.checks import refusal
    from tracemill.release.review import write_review
    from tracemill.release.stages import run_stages

    name = options.name or os.path.basename(storage.absolute(public or out))
    running = Options(workers=options.workers, ray=options.ray)
    # A dry run leaves the public folder alone, unless a cluster must reach the work.
    with _workspace(None if options.dry_run and not options.ray else public) as workspace:
        # Nothing of a release is kept for the next, however it ends.
        workspace.discard()
        with one_build(folder, built), closing(open_executor(running, [f"{folder}/{NAME}"])) as executor:
            runner = Runner(executor, workspace.store, progress=progress)
            draft = run_stages(built, files_of(folder, built), public, name, options, plan, runner)
        findings = write_review(plan.review, draft.foreign + draft.remaining + draft.redacted)
        faults = [refusal(str(public), draft.foreign, plan.review)] if draft.foreign else []
        if faults and not options.dry_run:
            raise TracemillError(f"{faults[0]} Nothing was written.")
        if draft.remaining:
            raise TracemillError(
                f"the second scan still found something in {draft.remaining[0].metadata['file']}, so {public} was not "
                f"written. {plan.review} lists it first. Name the value with --redact, or if harmless with --allow."
            )
        if not options.dry_run:
            workspace.commit(draft.files, encode_manifest(draft.manifest), None)
    warnings = draft.manifest["warnings"] + draft.advice + faults + workspace.warnings
    return Outcome(draft.manifest, plan.review, findings, warnings, draft.leftovers)


def _check_split_names(built: Manifest, listed: list[str]) -> None:
    """Raises if the name of a split holds a listed string.

    A split names files and configurations, where no placeholder can stand. The usual names give nothing away.
    """
    splits = set(built["options"]["split"]).union(*(entry["rows"] for entry in built["views"].values()))
    for split in sorted(splits - {"train", "validation", "test", "eval", "val", "dev"}):
        if any(folded(text) in folded(split) for text in listed):
            is_option = split in built["options"]["split"]
            remedy = "Build with another --split name" if is_option else "Rename it in the logs"
            raise TracemillError(f"the split {split} would publish a listed string. {remedy}.")


@contextmanager
def _workspace(public: str | None) -> Iterator[Workspace]:
    """Opens the place to work in: that of the public folder, or else a temporary one."""
    with tempfile.TemporaryDirectory() as scratch, open_workspace(public or f"{scratch}/dry-run") as workspace:
        yield workspace
