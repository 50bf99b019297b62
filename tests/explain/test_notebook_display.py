import json
import pickle
from html.parser import HTMLParser

import polars as pl
import pytest
from asking import build_chats, call, chat, result
from conversations import built, tangled
from support import needs_module

import tracemill


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_a_conversation_displays_with_its_trained_turns_marked(tmp_path):
    page = Page(tracemill.open(built(tmp_path, [tangled()])).conversation("trace-tangled", -1)._repr_html_())
    assert {
        "[2] assistant (not sampled here)",
        "[4] assistant (trained in branch 0)",
        "[10] assistant (trained)",
    } <= set(page.texts)
    assert "sft: 3 rows in train" in page.texts[0]


def test_logged_text_stays_text_and_a_long_result_is_folded_whole(tmp_path):
    hostile = "</pre><script>alert(1)</script><img src=x> $x$ &amp;"
    long = "\n".join(f"{n} {hostile}" for n in range(100))
    data = tracemill.open(build_chats(tmp_path, "out", [chat(hostile, call({"a": 1}, hostile), result(long), hostile)]))
    page = Page(data.conversation(data.traces.collect()["trace_id"][0])._repr_html_())
    assert page.tags == {"div", "pre", "b", "span", "i", "details", "summary", "style"}
    assert "".join(page.texts).count(hostile) == 103


def test_a_conversation_is_still_a_plain_list(tmp_path):
    messages = tracemill.open(built(tmp_path, [tangled()])).conversation("trace-tangled")
    assert json.loads(json.dumps(messages)) == messages and type(pickle.loads(pickle.dumps(messages))) is list
    messages[0]["content"] = "edited"
    assert messages._repr_html_() is None


@pytest.mark.parametrize("name", ["sft", "chat", "rl"])
def test_a_filtered_view_is_saved_so_that_datasets_reads_the_same_rows(tmp_path, name):
    datasets = needs_module("datasets")
    out, file = built(tmp_path, [tangled()], views=[name]), tmp_path / "saved/rows.parquet"
    rows = tracemill.open(out).view(name).filter(pl.col("branch") == 1).with_columns(mine=1)
    expected = [
        row | {"mine": 1}
        for row in datasets.load_dataset(str(out), name, split="train", cache_dir=tmp_path / "c")
        if row["branch"] == 1
    ]
    assert tracemill.save_view(rows, file) == len(expected) > 0
    assert list(datasets.Dataset.from_parquet(str(file), cache_dir=tmp_path / "c")) == expected
    assert tracemill.save_view(rows.collect().clear(), file) == 0
