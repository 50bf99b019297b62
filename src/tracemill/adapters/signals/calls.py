"""Pair each tool call with its result, and find what went wrong with it."""

from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.adapters.signals.forest import NO_ROW, Forest, joined
from tracemill.adapters.signals.malformed import REPORTED, is_malformed
from tracemill.folder.schema.arrow import flags

OUTCOMES = ("failed", "refused", "nonzero")


class Calls:
    """Every call of a forest, in order."""

    def __init__(self, forest: Forest) -> None:
        self._forest, self._calls = forest, forest["tool_calls"].values
        self._starts = forest["tool_calls"].offsets.to_numpy()
        self.reply = np.repeat(forest.rows, np.diff(self._starts))
        self.sampled = flags(forest["sampled"])[self.reply]
        self._last_reply = forest.nearest(forest.equals("role", "assistant"))
        self.result = self._results()

    def faults(self) -> dict[str, np.ndarray]:
        """For each kind, whether each call is a sampled one of that kind."""
        answered = self.result != NO_ROW
        found = {kind: answered & self._forest.equals("outcome", kind)[self.result] for kind in OUTCOMES}
        found |= {"malformed": self._malformed() | self._reported_malformed(), "repeated": self._repeated()}
        return {kind: marked & self.sampled for kind, marked in found.items()}

    def _results(self) -> np.ndarray:
        """Ids may be reused or missing, and a result may follow an unsampled copy of its reply."""
        forest, ids = self._forest, self._calls.field("id")
        is_result = forest.equals("role", "tool")
        rows = np.flatnonzero(is_result)
        reply, answers = self._last_reply[rows], forest["tool_call_id"].take(rows)
        codes = _codes(pa.concat_arrays([ids, answers]).fill_null(""))
        has_id, names_one = flags(pc.not_equal(ids, "")), flags(pc.not_equal(answers, ""))
        results = np.full(len(ids), NO_ROW)

        # A result with no id answers the call in its own position.
        place = self._starts[reply] + rows - forest.nearest(~is_result)[rows] - 1
        fits = np.flatnonzero((place >= self._starts[reply]) & (place < self._starts[reply + 1]))
        fits = fits[~names_one[fits] | ~has_id[place[fits]]]
        results[place[fits]] = rows[fits]

        for among in (has_id & self.sampled, has_id):
            calls = self._latest(np.flatnonzero(among), codes[: len(ids)], codes[len(ids) :], reply)
            answered, first = np.unique(calls[calls != NO_ROW], return_index=True)
            results[answered] = rows[calls != NO_ROW][first]
        return results

    def _latest(self, among: np.ndarray, codes: np.ndarray, wanted: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each wanted code, the last of these calls that has it, at or before that row of the same trace."""
        if not len(among):
            return np.full(len(wanted), NO_ROW)
        forest = self._forest
        keys = codes[among] * len(forest.rows) + self.reply[among]
        order = np.argsort(keys, kind="stable")
        at = np.searchsorted(keys[order], wanted * len(forest.rows) + rows, side="right") - 1
        calls = among[order[at]]
        same = (at >= 0) & (codes[calls] == wanted) & (forest.trace_of[self.reply[calls]] == forest.trace_of[rows])
        return np.where(same, calls, NO_ROW)

    def _repeated(self) -> np.ndarray:
        forest, answered = self._forest, np.flatnonzero(self.result != NO_ROW)
        codes = _codes(joined(self._calls.field("name"), self._calls.field("arguments")))
        parents = forest.parents[self.reply]
        before = self._last_reply[parents]
        twins = self._latest(answered, codes, codes, before)
        has_twin = (parents != NO_ROW) & (twins != NO_ROW) & (self.reply[twins] == before)
        alike = np.flatnonzero(has_twin & (self.result != NO_ROW))
        own, other = (
            joined(forest["content"].take(rows), forest["parts"].take(rows))
            for rows in (self.result[alike], self.result[twins[alike]])
        )
        repeated = np.zeros(len(codes), bool)
        repeated[alike] = flags(pc.equal(own, other))
        return repeated

    def _reported_malformed(self) -> np.ndarray:
        """Returns which calls the harness itself turned down as unusable. Most sessions log no schema to check."""
        forest, reported = self._forest, np.zeros(len(self.result), bool)
        # The same words in a result that is known to be sound are a file's or a command's.
        in_doubt = forest.equals("outcome", "failed") | flags(forest["outcome"].is_null())
        calls = np.flatnonzero((self.result != NO_ROW) & in_doubt[self.result])
        reported[calls] = flags(pc.match_substring_regex(forest["content"].take(self.result[calls]), REPORTED))
        return reported

    def _malformed(self) -> np.ndarray:
        forest = self._forest
        traces, roots = forest.trace_of[self.reply], forest.nearest(np.zeros(len(forest.rows), bool))[self.reply]
        by_root = forest.count(flags(forest["tools"].is_valid())) > 0
        declared = pa.concat_arrays([forest["tools"], forest.traces["tools"].chunk(0)]).dictionary_encode()
        which = declared.indices.fill_null(NO_ROW).to_numpy()[
            np.where(by_root[traces], roots, len(forest.rows) + traces)
        ]
        tools = [*declared.dictionary.to_pylist(), None]
        names, arguments = (self._calls.field(name).to_pylist() for name in ("name", "arguments"))
        return np.fromiter(map(is_malformed, names, arguments, map(tools.__getitem__, which.tolist())), bool)


def _codes(texts: pa.Array) -> np.ndarray:
    return cast(np.ndarray, texts.dictionary_encode().indices.to_numpy().astype(np.int64))
