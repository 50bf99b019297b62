"""Fills in the columns of `traces` and `messages` that follow from the messages, in the same way for every format.

These are the counts of tool calls and their faults, whether a trace finished, its opening words and its hashes. They
are worked out on Arrow columns for many traces at once. Start at `add_signals`.
"""

from itertools import pairwise
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_hexdigest

from tracemill.adapters.malformed import REPORTED, is_malformed
from tracemill.folder.schema.arrow import flags
from tracemill.folder.schema.texts import containing
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import loads
from tracemill.model.media import Read, with_base64
from tracemill.options.building import FAULTS

NO_ROW = -1
OUTCOMES = ("failed", "refused", "nonzero")
_TEXT_COLUMNS = ("content", "parts", "reasoning")
_OPENING_CHARACTERS = 120
# What a client puts before the user's own words, such as <system-reminder> or <environment_context>.
_INJECTED = r"(?s)\A(?:\s*<\w+[-_][\w-]+>.*?\n</\w+[-_][\w-]+>)+\s*"
_CALL_TAGS = (
    *("<tool_call>", "<function=", "<function_calls>", "<invoke name="),
    *("<execute_bash>", "<execute_ipython>", "<search>", "<|python_tag|>"),
)
# How harnesses without tool calling begin the user's turn that holds an action's result.
_OBSERVATION = (
    r"\A\s*(<(returncode|tool_response|observation)>|(OBSERVATION|Observation|API output|FUNCTION RESPONSE):"
    r"|EXECUTION RESULT of|(New|Current) Terminal (Output|Screen):|\[\w+( for [^\n]*)?\] Result:)"
)


class Forest:
    """The message trees of many whole traces, as arrays over their rows."""

    def __init__(self, traces: pa.Table, messages: pa.Table) -> None:
        self.traces, self._messages = traces, messages
        self.sizes = traces["nodes"].to_numpy()
        # The first row of each trace, and at the end the number of rows.
        self.starts = np.concatenate([[0], np.cumsum(self.sizes)])
        self.rows = np.arange(messages.num_rows)
        self.trace_of = np.repeat(np.arange(traces.num_rows), self.sizes)
        parents = self["parent"].fill_null(NO_ROW).to_numpy()
        self.parents = np.where(parents == NO_ROW, NO_ROW, parents + self.starts[self.trace_of])

    def __getitem__(self, column: str) -> pa.Array:
        return self._messages[column].chunk(0)

    def equals(self, column: str, value: object) -> np.ndarray:
        """Returns for each row whether its column has this value."""
        return flags(pc.equal(self[column], value))

    def nearest(self, wanted: np.ndarray) -> np.ndarray:
        """Returns for each row itself or its nearest ancestor that is wanted, or else its root."""
        found = np.where(wanted | (self.parents == NO_ROW), self.rows, self.parents)
        while not np.array_equal(further := found[found], found):
            found = further
        return found

    def count(self, rows: np.ndarray) -> np.ndarray:
        """Returns how many of these rows each trace has. The rows are given by number or by a mask."""
        return np.bincount(self.trace_of[rows], minlength=len(self.sizes))


class ToolCalls:
    """Every tool call of a forest, in order, each paired with its result."""

    def __init__(self, forest: Forest) -> None:
        self._forest, self._calls = forest, forest["tool_calls"].values
        self._starts = forest["tool_calls"].offsets.to_numpy()
        # For each call: the row of its reply, whether that was sampled, and the row of its result or `NO_ROW`.
        self.reply = np.repeat(forest.rows, np.diff(self._starts))
        self.sampled = flags(forest["sampled"])[self.reply]
        self._last_reply = forest.nearest(forest.equals("role", "assistant"))
        self.result = self._results()

    def faults(self) -> dict[str, np.ndarray]:
        """Returns for each kind of fault which calls were sampled and have it."""
        answered = self.result != NO_ROW
        found = {kind: answered & self._forest.equals("outcome", kind)[self.result] for kind in OUTCOMES}
        found |= {"malformed": self._malformed() | self._reported_malformed(), "repeated": self._repeated()}
        return {kind: marked & self.sampled for kind, marked in found.items()}

    def _results(self) -> np.ndarray:
        """Returns the row of each call's result.

        Ids may be reused or missing, and a result may follow an unsampled copy of its reply.
        """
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

        # A result with an id answers the latest call that has it. A sampled call is paired even if a copy follows it.
        for among in (has_id & self.sampled, has_id):
            calls = self._latest(np.flatnonzero(among), codes[: len(ids)], codes[len(ids) :], reply)
            answered, first = np.unique(calls[calls != NO_ROW], return_index=True)
            results[answered] = rows[calls != NO_ROW][first]
        return results

    def _latest(self, among: np.ndarray, codes: np.ndarray, wanted: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns for each wanted code the last of these calls that has it, at or before that row of its trace."""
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
        """Returns which calls repeat one of the reply before, and got the same result."""
        forest, answered = self._forest, np.flatnonzero(self.result != NO_ROW)
        codes = _codes(_joined(self._calls.field("name"), self._calls.field("arguments")))
        parents = forest.parents[self.reply]
        before = self._last_reply[parents]
        twins = self._latest(answered, codes, codes, before)
        has_twin = (parents != NO_ROW) & (twins != NO_ROW) & (self.reply[twins] == before)
        alike = np.flatnonzero(has_twin & (self.result != NO_ROW))
        own, other = (
            _joined(forest["content"].take(rows), forest["parts"].take(rows))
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
        """Returns which calls do not fit the tools that were declared."""
        forest = self._forest
        traces = forest.trace_of[self.reply]
        roots = forest.nearest(np.zeros(len(forest.rows), bool))[self.reply]
        # A call's tools are its root's if the roots of that trace have their own, and otherwise the trace's.
        by_root = forest.count(flags(forest["tools"].is_valid())) > 0
        declared = pa.concat_arrays([forest["tools"], forest.traces["tools"].chunk(0)]).dictionary_encode()
        holders = np.where(by_root[traces], roots, len(forest.rows) + traces)
        which = declared.indices.fill_null(NO_ROW).to_numpy()[holders]
        tools = [*declared.dictionary.to_pylist(), None]
        names, arguments = (self._calls.field(name).to_pylist() for name in ("name", "arguments"))
        return np.fromiter(map(is_malformed, names, arguments, map(tools.__getitem__, which.tolist())), bool)


def add_signals(traces: pa.Table, messages: pa.Table, read: Read) -> tuple[pa.Table, pa.Table]:
    """Returns both tables with their derived columns filled in.

    `messages` must hold all the messages of these traces, in order, and each column must be one chunk. `read` gives
    the attachments that they refer to. Those are hashed as Base64, so that no id depends on how they are stored.
    """
    forest = Forest(traces, messages)
    unread = _may_call_in_text(forest)
    none = pa.array(np.zeros(traces.num_rows, np.int32), mask=unread)
    counts = {f"{kind}_calls": none for kind in ("tool", *FAULTS)}
    if len(forest["tool_calls"].values):
        calls = ToolCalls(forest)
        faults = calls.faults()
        counts = _call_counts(forest, calls, faults, unread)
        messages = _with_columns(messages, faults=_faults_by_reply(forest, calls, faults))
    can_tell = forest.count(flags(forest["interruption"].is_valid())) > 0
    interruptions = pa.array(forest.count(flags(forest["interruption"])), mask=~can_tell)
    is_evaluation = flags(pc.equal(traces["phase"].chunk(0), "eval"))
    held_out = pc.if_else(pa.array(is_evaluation), "eval", traces["held_out"].chunk(0))
    traces = _with_columns(
        traces,
        **counts,
        **_opening_columns(forest, read),
        content_id=pa.array(_content_ids(forest, read)),
        interruptions=interruptions,
        finished=_finished(forest),
        held_out=held_out,
    )
    return traces, messages


def _call_counts(
    forest: Forest, calls: ToolCalls, faults: dict[str, np.ndarray], unread: np.ndarray
) -> dict[str, pa.Array]:
    """Returns each trace's counts of calls. Where the log cannot tell that there were none, a count is null, not 0."""
    results = calls.result[calls.sampled & (calls.result != NO_ROW)]
    unjudged = results[flags(forest["outcome"].is_null())[results]]
    has_calls = forest.count(calls.reply[calls.sampled]) > 0
    uncounted = unread & ~has_calls
    lacks_outcomes = uncounted | (forest.count(unjudged) > 0) | (has_calls & (forest.count(results) == 0))
    counts = {}
    for kind, marked in {"tool": calls.sampled, **faults}.items():
        count = forest.count(calls.reply[marked])
        unknown = lacks_outcomes if kind in OUTCOMES else uncounted
        counts[f"{kind}_calls"] = pa.array(count, mask=unknown & (count == 0))
    return counts


def _may_call_in_text(forest: Forest) -> np.ndarray:
    """Returns for each trace whether a reply seems to make calls in its text, or was logged only as tokens."""
    content, replies = forest["content"], flags(forest["sampled"])
    only_tokens = flags(forest["token_ids"].is_valid()) & ~flags(pc.not_equal(content, ""))
    writes_call = replies & (only_tokens | containing(content, *_CALL_TAGS))
    answers = (forest.parents != NO_ROW) & replies[forest.parents]
    is_result = answers & forest.equals("role", "tool")
    others = np.flatnonzero(answers & ~is_result)
    texts = content.take(others)
    # SWE-agent's results have no opening of their own, and end in the shell's prompt.
    is_result[others] = flags(pc.match_substring_regex(texts, _OBSERVATION)) | flags(pc.ends_with(texts, "\nbash-$"))
    return np.asarray(forest.count(writes_call | is_result) > 0)


def _faults_by_reply(forest: Forest, calls: ToolCalls, faults: dict[str, np.ndarray]) -> pa.Array:
    """Returns the `faults` column: for each reply, the kinds of fault among its calls."""
    has = np.zeros((len(forest.rows), len(FAULTS)), bool)
    for at, kind in enumerate(FAULTS):
        has[calls.reply[faults[kind]], at] = True
    sizes = has.sum(axis=1)
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.array(FAULTS).take(np.nonzero(has)[1]), mask=pa.array(sizes == 0))


def _finished(forest: Forest) -> pa.Array:
    """Returns for each trace whether it was submitted, or ends in a reply without calls.

    The end is the last turn that was not withdrawn. A closing note from the client is no turn.
    """
    turns = np.flatnonzero(~flags(forest["withdrawn"]) & ~forest.equals("role", "system"))
    is_last = np.diff(forest.trace_of[turns], append=-1) != 0
    has_calls = flags(pc.greater(pc.list_value_length(forest["tool_calls"]), 0))
    closes = forest.equals("role", "assistant") & ~has_calls
    finished = (forest.count(turns[is_last & closes[turns]]) > 0) | flags(forest.traces["submitted"].chunk(0))
    return pa.array(finished, mask=~finished & (forest.sizes == 0))


def _content_ids(forest: Forest, read: Read) -> list[str]:
    """Returns a hash of each conversation that ignores its file, ids and times.

    Users keep lists of these hashes, so they must not change.
    """
    said = _joined(
        *(forest[name] for name in ("parent", "role", "sampled", "name", "tools", *_TEXT_COLUMNS)),
        _calls_as_text(forest),
    )
    bounds = np.frombuffer(said.buffers()[1], np.int64)[forest.starts].tolist()
    text = memoryview(said.buffers()[2])
    seeds = [xxh3_64_intdigest(tools.encode()) if tools else 0 for tools in forest.traces["tools"].to_pylist()]
    ids = [
        xxh3_128_hexdigest(text[start:end], seed) for (start, end), seed in zip(pairwise(bounds), seeds, strict=True)
    ]
    refers = flags(pc.match_substring(forest["parts"], ";sha256,"))
    for trace in np.flatnonzero(forest.count(refers)):
        digest = xxh3_128(seed=seeds[trace])
        for row in range(forest.starts[trace], forest.starts[trace + 1]):
            digest.update(with_base64(said[row].as_py(), read).encode() if refers[row] else said[row].as_buffer())
        ids[trace] = digest.hexdigest()
    # Where a reply was logged only as tokens, they are all that tells two conversations apart.
    tokens = forest["token_ids"]
    silent = flags(forest["sampled"]) & flags(tokens.is_valid()) & flags(forest["tool_calls"].is_null())
    for name in _TEXT_COLUMNS:
        silent &= ~flags(pc.not_equal(forest[name], ""))
    for trace in np.flatnonzero(forest.count(silent)):
        own = tokens.slice(forest.starts[trace], forest.sizes[trace]).flatten()
        ids[trace] = xxh3_128_hexdigest(ids[trace].encode() + own.to_numpy().tobytes())
    return ids


def _calls_as_text(forest: Forest) -> pa.Array:
    """Returns the names and arguments of each row's calls. Their ids are random, and are left out."""
    calls = forest["tool_calls"]
    each = _joined(calls.values.field("name"), calls.values.field("arguments"))
    return pc.binary_join(pa.ListArray.from_arrays(calls.offsets, each), pa.scalar("", pa.large_string()))


def _opening_columns(forest: Forest, read: Read) -> dict[str, pa.Array]:
    """Returns `opening`, `opening_id` and `question_id`, from the user's turns before the first sampled reply.

    The last of those is the request. The first question is the last before any assistant turn, so it is another turn
    only where examples or history come first. With these stored, lists and splits need read no messages.
    """
    asks, starts = forest.equals("role", "user"), forest.starts[forest.trace_of]
    is_after_user = _follows(asks, starts)
    rows = np.flatnonzero(asks & ~_follows(flags(forest["sampled"]) & is_after_user, starts))
    texts = forest["content"].take(rows)
    if pc.starts_with(texts, "<").true_count:
        texts = pc.replace_substring_regex(texts, _INJECTED, "")
    with_words = flags(pc.not_equal(texts, ""))
    rows, texts = rows[with_words], texts.filter(with_words)

    def last_of(places: np.ndarray) -> pa.Array:
        last = np.full(len(forest.sizes), -1)
        np.maximum.at(last, forest.trace_of[rows[places]], places)
        return pa.array(last, mask=last < 0)

    is_later = _follows(forest.equals("role", "assistant") & is_after_user, starts)[rows]
    questions, requests = last_of(np.flatnonzero(~is_later)), last_of(np.arange(len(rows)))
    all_parts = (parts and with_base64(parts, read) for parts in forest["parts"].take(rows).to_pylist())
    ids = list(map(_turn_id, texts.to_pylist(), all_parts))
    counts = forest.count(rows)
    opening_ids = [
        None if not count else ids[end - 1] if count == 1 else stable_id(ids[end - count : end])
        for count, end in zip(counts.tolist(), np.cumsum(counts).tolist(), strict=True)
    ]
    return {
        "opening": pc.utf8_slice_codeunits(texts, 0, _OPENING_CHARACTERS).take(requests),
        "opening_id": pa.array(opening_ids, pa.string()),
        "question_id": pa.array(ids, pa.string()).take(questions),
    }


def _turn_id(text: str, parts: str | None) -> str:
    """Hashes a turn. The same words about another picture are another question."""
    media = [part for part in loads(parts) if type(part) is dict and part.get("type") != "text"] if parts else []
    return stable_id(text.strip(), *media)


def _follows(marked: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns for each row whether an earlier row of its trace is marked."""
    before = np.cumsum(marked) - marked
    return np.asarray(before > before[starts])


def _codes(texts: pa.Array) -> np.ndarray:
    """Returns a number for each text, which is the same for equal texts."""
    return cast(np.ndarray, texts.dictionary_encode().indices.to_numpy().astype(np.int64))


def _joined(*texts: pa.Array) -> pa.Array:
    """Joins columns of text row by row, with a separator after each. Null counts as empty text."""
    empty, separator = (pa.scalar(text, pa.large_string()) for text in ("", "\x1f"))
    parts = [text.cast(pa.large_string()) for text in texts]
    return pc.binary_join_element_wise(*parts, empty, separator, null_handling="replace")


def _with_columns(table: pa.Table, **columns: pa.Array) -> pa.Table:
    for name, values in columns.items():
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, values.cast(field.type))
    return table
