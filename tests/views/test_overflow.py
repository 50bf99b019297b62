"""`--max-tokens`, `--overflow` and `--max-tool-output`."""

import json
import pkgutil
import random
from itertools import pairwise

import pytest
from conversations import built, call, chat, conversation, left_out, say, source_entry, step, trained
from support import episode, manifest, needs_module, view

from tracemill.errors import UsageError
from tracemill.views.tokens.ruler import Ruler


def built_with_late_results(tmp_path, logs, **options):
    """Builds logs in which a result may come after a later reply. By default, that makes the reply incomplete."""
    return built(tmp_path, logs, train_incomplete=True, **options)


def session(seed, turns=30):
    """Parallel calls, reasoning, follow-ups, and results that come after a later reply."""
    chance, late = random.Random(seed), []
    messages = [say("system", "SYSTEM"), say("user", f"TASK {seed}")]
    for n in range(turns):
        calls = [call(f"c{n}-{k}", n=n) for k in range(chance.choice([0, 1, 1, 2]))]
        messages.append(
            say("assistant", f"{seed}:{n}", tool_calls=calls, reasoning_content="hm" * chance.randint(0, 30))
        )
        results, late = late + [say("tool", "r" * chance.randint(1, 150), tool_call_id=c["id"]) for c in calls], []
        if len(calls) == 2 and chance.random() < 0.3:
            late = [results.pop()]
        messages += results
        if not results or chance.random() < 0.1:
            messages.append(say("user", f"USER {n}"))
    return chat(*messages)


def estimate(row):
    def texts(values):
        return [json.dumps(each, separators=(",", ":")) for each in values or []]

    return Ruler(None).estimate(texts(row["prompt"] + row["completion"]), texts(row["tools"]))


def test_windows_train_each_reply_once_behind_what_it_answers(tmp_path):
    logs = [session(seed) for seed in range(25)]
    out = built_with_late_results(
        tmp_path, logs, max_tokens=1300, overflow="window", views=["sft", "chat"], tools="infer"
    )
    assert trained(out) == [f"{seed}:{n}" for seed in range(25) for n in range(30)]
    assert len(view(out, "sft")) == len(view(out, "chat")) > 75
    for row in view(out, "sft"):
        shown = row["prompt"] + row["completion"]
        logged = logs[int(shown[1]["content"].split()[1])]["messages"]
        at = [message["content"] for message in logged].index(row["completion"][0]["content"])
        assert estimate(row) <= 1300 and shown[0]["content"] == "SYSTEM"
        assert row["prompt"][-1]["content"] == logged[at - 1]["content"]
        assert [m for m in logged[:at] if m["role"] == "user"][-1] in row["prompt"]
        made = {each["id"] for message in shown for each in message.get("tool_calls", [])}
        assert {message["tool_call_id"] for message in shown if message["role"] == "tool"} <= made
        due = {message.get("tool_call_id") for message in logged[:at]} & made
        assert due <= {message.get("tool_call_id") for message in shown}


@pytest.mark.parametrize("overflow", ["cut", "window"])
def test_with_a_tokenizer_no_row_is_longer(tmp_path, tokenizer, trl_templates, overflow):
    template, logs = trl_templates / "qwen3.jinja", [session(seed, 20) for seed in range(2)]
    options = {"tokenizer": tokenizer, "chat_template": template, "max_tokens": 2000, "overflow": overflow}
    out = built_with_late_results(tmp_path, logs, views=["sft", "sft-tokens"], **options)
    loaded = needs_module("transformers").AutoTokenizer.from_pretrained(tokenizer)
    rendered = (
        loaded.apply_chat_template(row["prompt"] + row["completion"], chat_template=each.read_text())["input_ids"]
        for row in view(out, "sft")
        for each in (template, trl_templates / "qwen3_training.jinja")
    )
    assert 1200 < max(map(len, rendered)) <= 2000
    assert max(row["num_tokens"] for row in view(out, "sft-tokens")) <= 2000
    nodes = [[node for row in view(out, name) for node in row["nodes"]] for name in ("sft", "sft-tokens")]
    assert nodes[0] == nodes[1] and (len(nodes[0]) == 40) == (overflow == "window")


def test_cut_keeps_the_longest_start_and_counts_the_rest(tmp_path):
    log = [session(1)]
    whole = source_entry(built_with_late_results(tmp_path, log))["trained_tokens"]
    (row,) = view(out := built_with_late_results(tmp_path, log, max_tokens=600, overflow="cut"), "sft")
    entry, kept, length = source_entry(out), len(row["nodes"]), estimate(row)
    assert not row["edited"] and abs(entry["trained_tokens"] + entry["tokens_lost"]["--max-tokens"] - whole) <= 1
    assert [
        len(trained(built_with_late_results(tmp_path, log, max_tokens=length - n, overflow="cut"))) for n in (0, 1)
    ] == [kept, kept - 1]
    assert trained(built_with_late_results(tmp_path, log, max_tokens=600, overflow="cut", min_kept=kept / 30))
    assert left_out(
        built_with_late_results(tmp_path, log, max_tokens=600, overflow="cut", min_kept=(kept + 1) / 30)
    ) == {"--min-kept": 1}


def test_a_reply_is_not_trained_without_the_result_that_it_answers(tmp_path):
    log = [chat("q", *step("a", "ok"), *step("b", "word " * 2000), *step("c", "ok"), say("assistant", "d"))]
    out = built(tmp_path, log, max_tokens=450, overflow="window")
    assert trained(out) == ["a", "b", "d"] and left_out(out, unit="rows") == {"--max-tokens": 1}
    assert trained(built(tmp_path, log, max_tokens=450, overflow="window", max_tool_output=50)) == ["a", "b", "c", "d"]


def test_a_result_that_comes_very_late_costs_only_the_reply_to_it(tmp_path):
    started, result = step("job", "finished")
    before, after = ([message for n in range(30) for message in step(f"{name}{n}", "r" * 99)] for name in "ab")
    out = built_with_late_results(
        tmp_path, [chat("q", started, *before, result, *after)], max_tokens=500, overflow="window"
    )
    assert trained(out) == ["job", *(f"a{n}" for n in range(30)), *(f"b{n}" for n in range(1, 30))]
    assert not any(result in row["prompt"] + row["completion"] for row in view(out, "sft"))


@pytest.mark.parametrize("shape", ["plain", "late result", "long opening", "overlapping calls", "forks"])
def test_the_work_of_windows_is_linear(tmp_path, monkeypatch, shape):
    def log(turns):
        steps = [step(f"s{n}", "r" * 99) for n in range(turns)]
        said = [message for pair in steps for message in pair]
        if shape == "forks":
            trunk = [("tool" if at % 2 else "assistant", f"{at}" * 30) for at in range(2 * turns)]
            forks = [("assistant", "fork", {"parent": at}) for at in range(10, 2 * turns, 10)]
            return conversation("forks", ("user", "q"), *trunk, *forks)
        if shape == "late result":
            said.append(said.pop(1))
        if shape == "overlapping calls":
            said = [steps[0][0], *(message for old, new in pairwise(steps) for message in (new[0], old[1]))]
        return chat("q" * (4000 if shape == "long opening" else 1), *said)

    def work(turns):
        seen.clear()
        built_with_late_results(
            tmp_path, [log(turns)], views="sft", max_tokens=500, overflow="window", max_tool_output=20
        )
        return len(seen)

    seen = []
    for name in ("tokens.ruler.Ruler.cost", "view_input.message_json", "edits.strip._shortened"):
        real = pkgutil.resolve_name(f"tracemill.views.{name}")
        monkeypatch.setattr(f"tracemill.views.{name}", lambda *given, real=real: seen.append(1) or real(*given))
    assert 0 < work(1000) < 14 * work(100)


def test_lost_and_trained_tokens_add_up_in_sft_tokens(tmp_path, tokenizer, trl_templates):
    options = {"tokenizer": tokenizer, "chat_template": trl_templates / "qwen3_training.jinja", "views": "sft-tokens"}
    whole = source_entry(built_with_late_results(tmp_path, [session(1)], **options), "sft-tokens")["trained_tokens"]
    out = built_with_late_results(tmp_path, [session(1)], max_tokens=2000, overflow="cut", **options)
    entry = source_entry(out, "sft-tokens")
    assert 0 < entry["trained_tokens"] == whole - entry["tokens_lost"]["--max-tokens"] < whole
    assert "max_length=2000" in (out / "README.md").read_text()


def test_a_row_is_measured_by_its_own_text(tmp_path):
    usage = {"node": 1, "model": "m", "usage": {"prompt_tokens": 20_000, "completion_tokens": 5}}
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 9000}}]
    logs = [episode("short", "hi", "hello", calls=[usage]), episode("long", "hi", "hello " * 200)]
    out = built(tmp_path, logs, max_tokens="0.1k", views=["sft", "chat", "kto"])
    assert [left_out(out, name) for name in ("sft", "chat", "kto")] == [{"--max-tokens": 1}] * 3
    assert trained(out) == ["hello"]
    assert view(built(tmp_path, [chat(say("user", picture), "a cat")], max_tokens=100, views=["chat"]), "chat")


def test_a_result_is_cut_between_words_and_outside_keys(tmp_path):
    key = "-----BEGIN PRIVATE KEY-----\n" + "QUJD\n" * 100 + "-----END PRIVATE KEY-----"
    results = ["short", " ".join(f"token{n:020}" for n in range(99)), f"cat\n{key}\n$", "中" * 900]
    logs = [chat("q", *step("a", result), say("assistant", "b")) for result in results]
    short, words, pem, unspaced = (
        row["completion"][1]["content"] for row in view(built(tmp_path, logs, max_tool_output=60), "sft")
    )
    assert short == "short" and max(map(len, (words, pem, unspaced))) <= 240 and "QUJD" not in pem
    assert {len(word) for word in words.split() if "0000" in word} == {25} and words.endswith("98")
    assert unspaced.count("中") + int(unspaced.split()[2]) == 900


def test_an_empty_view_names_the_limit(tmp_path):
    (warning,) = manifest(built(tmp_path, [chat("q", "a" * 900)], max_tokens=9))["warnings"]
    assert "sft is empty" in warning and "--max-tokens (1)" in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overflow": "cut"}, "needs --max-tokens"),
        ({"max_tokens": 9, "min_kept": 0.5}, "needs --overflow cut"),
        ({"max_tokens": "16 kB"}, "not a count of tokens"),
        ({"mask": "error"}, "choose from failed, refused"),
    ],
)
def test_wrong_usage(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        built(tmp_path, [], **options)
