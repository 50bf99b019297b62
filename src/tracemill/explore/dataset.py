"""Opens a built or released folder for reading from Python."""

import html
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from tracemill import storage
from tracemill.errors import TracemillError, UsageError, unknown_name
from tracemill.explore import paired
from tracemill.explore.notebook import DisplayedMessages
from tracemill.explore.statistics import PASS_THRESHOLD, USUAL_K, by_step, by_task, scores_by_step
from tracemill.explore.transcript import find_trace, read_transcript
from tracemill.folder import shards, verification
from tracemill.folder.formulas import SCORE_COLUMNS, Reward, score_frames
from tracemill.folder.frames import decision_files, scan
from tracemill.folder.manifest import Manifest, files_of, made_views, read_manifest
from tracemill.folder.media import Media
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.schema.views import VIEW_ROWS, Decision
from tracemill.folder.shards import held_out_splits, view_splits
from tracemill.folder.trees import Tree, leaves, node_arrays, trees
from tracemill.pipeline.export.later import check_target, export_from
from tracemill.storage.atomic_write import atomic_write
from tracemill.views.trainer_json import message_dict


class _Table:
    """An attribute of `Dataset` that gives the table of its own name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, dataset: "Dataset", owner: type | None = None) -> pl.LazyFrame:
        return self if dataset is None else dataset.table(self._name)


class Dataset:
    """A built or released folder. Each table is an attribute, and a Polars LazyFrame.

    A method that takes a trace's id also takes the start of one.
    """

    runs = _Table()
    events = _Table()
    ideas = _Table()
    episodes = _Table()
    traces = _Table()
    messages = _Table()
    media = _Table()
    calls = _Table()
    timings = _Table()
    rejects = _Table()

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = storage.absolute(os.fspath(folder))
        self.manifest: Manifest = read_manifest(self.folder)
        self.files = files_of(self.folder, self.manifest)

    @property
    def tables(self) -> list[str]:
        """Returns the names of the folder's tables. Only a release can lack any."""
        return list(self.manifest["tables"])

    @property
    def views(self) -> list[str]:
        """Returns the names of the views that have rows or were asked for by name."""
        return list(self.manifest["views"])

    @property
    def decisions(self) -> pl.LazyFrame:
        """Returns a row for each trace and view: why it was left out, or its split, rows and trained tokens."""
        if self.manifest["kind"] == "release":
            raise TracemillError(f"{self.folder} is a release, which holds no decisions. Open the built folder.")
        files = decision_files(self.files)
        if not files and self.views and self.manifest["tables"]["traces"]:
            raise TracemillError(f"{self.folder} was built before decisions were recorded. Rebuild it to get them.")
        return scan(files, Decision)

    @property
    def steps(self) -> pl.LazyFrame:
        """Returns a row for each run, phase and training step, with its reward, length and token figures."""
        messages = self.messages if "messages" in self.tables else scan([], TABLES["messages"])
        return by_step(self.traces, messages)

    @property
    def step_scores(self) -> pl.LazyFrame:
        """Returns a row for each run, phase, step and part of the reward, with its `name` and `mean_score`."""
        return scores_by_step(self.traces)

    @property
    def tasks(self) -> pl.LazyFrame:
        """Returns a row for each run, phase and task, with its pass rate and pass@k. A reward of 1 or more passes."""
        return self.pass_rates()

    def pass_rates(
        self, threshold: float = PASS_THRESHOLD, k: int | Iterable[int] = USUAL_K, *, score: str | None = None
    ) -> pl.LazyFrame:
        """Returns the rows of `tasks` for another least reward that passes, or for other values of k.

        `score` judges by a part of the reward, or by arithmetic over parts, as `--reward` takes them.
        """
        return by_task(self.traces if score is None else self._reward(score).applied(self.traces), threshold, k)

    def compare(self, a: str, b: str, *, score: str | None = None) -> pl.DataFrame:
        """Compares the rewards of the traces that meet two `--where` conditions, over the tasks that both have.

        Returns one row: `tasks`, `mean_a`, `mean_b`, their `difference` (b minus a), and `low` and `high` of its 95%
        interval. `score` takes the place of the reward, as in `pass_rates`.
        """
        from tracemill.explore.search import chosen_traces  # It imports this module.

        reward = None if score is None else self._reward(score)
        columns = [*paired.COLUMNS, *(("format", *SCORE_COLUMNS) if reward else ())]

        def side(where: str) -> Iterator[pl.DataFrame]:
            return (reward.applied(traces) if reward else traces for _, traces in chosen_traces(self, columns, where))

        return paired.compare(side(a), side(b))

    def table(self, name: str) -> pl.LazyFrame:
        """Returns the table with this name."""
        self.require_table(name)
        return scan((blob for path, blob in self.files.items() if path.startswith(f"tables/{name}/")), TABLES[name])

    def view(self, name: str, split: str | None = None) -> pl.LazyFrame:
        """Returns a view's rows, of one split or of all. Each message and tool is a string of JSON."""
        if name not in VIEW_ROWS:
            raise unknown_name("view", name, VIEW_ROWS)
        if name not in made_views(self.manifest):
            raise TracemillError(
                f"{self.folder} has no view {name}; it has {', '.join(self.views) or 'none'}. "
                f"Build it with --view {name}."
            )
        splits = view_splits(self.files, name, self.manifest["options"]["split"])
        if split is not None and split not in splits and split not in held_out_splits(self.files):
            raise unknown_name("split", split, splits)
        return scan(shards.view_files(self.files, name, split).values(), VIEW_ROWS[name])

    def branches(self, trace_id: str) -> list[list[int]]:
        """Returns the nodes on each of a trace's root-to-leaf paths, in the order in which views number them."""
        with self._tree(trace_id) as tree:
            return [tree.path_to(leaf) for leaf in leaves(tree.column("parent"))]

    def conversation(self, trace_id: str, branch: int = 0) -> list[dict[str, Any]]:
        """Returns one branch of a trace, as the message dicts that chat templates take. Branch -1 is the last.

        A notebook displays it with the trained turns marked.
        """
        with self._tree(trace_id) as tree:
            if not (ends := leaves(tree.column("parent"))):
                return []
            if not -len(ends) <= branch < len(ends):
                raise UsageError(f"trace {trace_id} has no branch {branch}. Choose from 0 to {len(ends) - 1}.")
            media = Media.of_folder(self.files)
            messages = [message_dict(media.inlined(tree.nodes[node])) for node in tree.path_to(ends[branch])]
        return DisplayedMessages(messages, partial(read_transcript, self.manifest, self.files, trace_id), branch)

    def arrays(self, trace_id: str, node: int) -> dict[str, np.ndarray]:
        """Returns every array recorded on one message, by name, in its own type and shape."""
        with self._tree(trace_id) as tree:
            if not 0 <= node < tree.size:
                raise UsageError(f"trace {trace_id} has no node {node}. It has {tree.size}, numbered from 0.")
            return node_arrays(tree.batch, tree.first + node)

    def verify(self) -> list[str]:
        """Returns the faults that `tracemill verify` would print. An empty list means that the folder is whole."""
        return verification.verify(self.folder)

    def export(self, name: str, file: str | os.PathLike[str], split: str | None = None) -> int:
        """Writes one export as `tracemill export` does, and returns the number of its rows."""
        check_target(self.folder, os.fspath(file))
        with atomic_write(os.fspath(file)) as stream:
            done = export_from(self.folder, name, stream, split, file=os.fspath(file))
        for warning in done.warnings:
            warnings.warn(warning, stacklevel=2)
        return done.rows

    def __repr__(self) -> str:
        lines = (f"  {kind:<6}{name:<11}{rows:>13,}  {splits}".rstrip() for kind, name, rows, splits in self._sizes())
        return "\n".join([f"Dataset({self.folder!r})", *lines])

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><td>{kind}<td><code>{html.escape(name)}</code><td>{rows:,}<td>{html.escape(splits)}"
            for kind, name, rows, splits in self._sizes()
        )
        heading = f"<b>Dataset</b> <code>{html.escape(self.folder)}</code>"
        return f"<div>{heading}<table><tr><th>Kind<th>Name<th>Rows<th>Splits{rows}</table></div>"

    def _sizes(self) -> Iterator[tuple[str, str, int, str]]:
        """Yields the kind, name, row count and splits of each table and view."""
        for name, rows in self.manifest["tables"].items():
            yield "table", name, rows, ""
        for name, entry in self.manifest["views"].items():
            splits = ", ".join(f"{split} {rows:,}" for split, rows in entry["rows"].items())
            yield "view", name, sum(entry["rows"].values()), splits

    def require_table(self, name: str) -> None:
        """Raises `TracemillError` unless the folder holds this table."""
        if name not in TABLES:
            raise unknown_name("table", name, TABLES)
        # A folder without `media` has its attachments within the messages, and so reads as having none there.
        if name not in self.tables and name != "media":
            raise TracemillError(f"{self.folder} is a release without the table {name}. Open the built folder.")

    def _reward(self, text: str) -> Reward:
        """Returns the reward that a `score` argument names."""
        self.require_table("traces")
        return Reward(text, "score", lambda: score_frames(shards.shards_in(self.files)))

    @contextmanager
    def _tree(self, trace_id: str) -> Iterator[Tree]:
        """Yields a trace's message tree, which can be read until the block ends."""
        self.require_table("traces")
        self.require_table("messages")
        shard, row = find_trace(self.files, trace_id)
        yield from trees(shards.shards_in(self.files)[shard], ["trace_id"], [row])
