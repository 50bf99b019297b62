"""What RL trainers write. The fixtures are made up, in each writer's layout."""

import json
import random
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, build, manifest, table, view, write_jsonl

from tracemill import TracemillError
from tracemill.model.ids import stable_id

CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def group_sizes(out):
    groups = [trace["group_id"] for trace in table(out, "traces")]
    return [groups.count(group) for group in dict.fromkeys(groups)]


def trained(out):
    return [said["content"] for row in view(out, "sft") for said in row["completion"] if said["role"] == "assistant"]


def warnings(out):
    return "\n".join(manifest(out)["warnings"])


@pytest.mark.parametrize("name", ["trl", "art", "areal", "verl", "skyrl", "nemo-gym", "nemo-rl", "token-rows"])
def test_a_run_is_one_run_and_no_template_is_left_in_its_text(name, tmp_path):
    out = build(FIXTURES / name, tmp_path / "out", views=["sft", "chat", "kto", "prompts", "preference"])
    assert len(table(out, "runs")) == 1 and manifest(out)["unrecognised"] == []
    written = json.dumps([view(out, name) for name in manifest(out)["views"]])
    assert "<|im_" not in written and "assistant\\n" not in written


def test_trl_lists_its_columns_and_lets_the_user_choose(tmp_path):
    out = build(FIXTURES / "trl", tmp_path / "out")
    assert columns(table(out, "traces"), "step", "reward", "advantage")[1:3] == [(1, None, -0.5), (2, None, 0.5)]
    assert "--reward NAME: is_prime, judge_seconds" in warnings(out)
    assert trained(out) == ["11", "12"] * 2 and group_sizes(out) == [2, 2]
    out = build(FIXTURES / "trl", tmp_path / "out", reward="is_prime")
    assert [trace["reward"] for trace in table(out, "traces")] == [1, 0, 1, 0] and "--reward" not in warnings(out)


def test_trl_with_one_number_has_a_reward_and_rendered_prompts_are_not_text(tmp_path):
    prompts = ["2 + 2 =", "user\n2 + 2?\nassistant\n"]
    rows = [{"step": 1, "prompt": text, "completion": " 4", "right": 1.0, "advantage": 0.0} for text in prompts]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "completions_00001.parquet")
    out = build(tmp_path / "completions_00001.parquet", tmp_path / "out")
    assert columns(table(out, "traces"), "reward", "rewritten") == [(1, False), (1, True)]


def test_art_trains_only_its_choices(tmp_path):
    out = build(FIXTURES / "art", tmp_path / "out", where="phase = 'train'")
    assert columns(table(out, "traces"), "phase", "step")[::3] == [("train", 2), ("train", 3), ("eval", 3)]
    assert group_sizes(out) == [2, 1] * 3
    assert [text for text in trained(out) if text] == ["17", "18", "19", "11", "12", "13"]
    assert sum(bool(row["tool_calls"]) and row["sampled"] for row in table(out, "messages")) == 6


def test_areal_is_parsed_back_only_where_that_is_certain(tmp_path):
    out = build(FIXTURES / "areal", tmp_path / "out")
    assert columns(table(out, "traces"), "phase", "step", "rewritten", "output_tokens") == [
        ("eval", 5, False, 3),
        ("train", 5, False, 3),
        ("train", 5, True, 3),
        ("train", 5, True, 3),
    ]
    assert trained(out) == ["23", "11"] and group_sizes(out) == [1, 3]
    assert [said["role"] for said in view(out, "sft")[0]["prompt"]] == ["system", "user"]


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        (CHATML.format("q") + "<think>\n", "t</think>a<|im_end|>"),
        (CHATML.format("<tool_response>\n1\n</tool_response>"), "a<|im_end|>"),
        (CHATML.format("<|vision_start|><|image_pad|>"), "a<|im_end|>"),
        (CHATML.format("q"), '<tool_call>\n{"name": "f"}\n</tool_call><|im_end|>'),
        (CHATML.format("q"), "a<|im_end|>more"),
        ("<|start_header_id|>user<|end_header_id|>\n\nq<|eot_id|>", "a<|eot_id|>"),
    ],
)
def test_doubtful_rendered_text_stays_as_it_is(tmp_path, prompt, completion):
    row = {"input_prompt": prompt, "output_response": completion, "score": 1, "env_class": "e"}
    out = build(write_jsonl(tmp_path / "e.jsonl", [row]), tmp_path / "out")
    assert [said["content"] for said in table(out, "messages")] == [prompt, completion] and trained(out) == []


def test_verl_has_scores_groups_and_phases_but_no_conversations(tmp_path):
    out = build(FIXTURES / "verl", tmp_path / "out")
    traces = table(out, "traces")
    assert columns(traces, "phase", "step")[::3] == [("train", 1), ("train", 2), ("eval", 2)]
    assert group_sizes(out) == [2, 1, 2, 1, 2] and trained(out) == []
    assert json.loads(traces[0]["rewards"]) == {"score": {"score": 1, "weight": 1}, "acc": {"score": 1, "weight": 0}}
    assert json.loads(traces[0]["task"])["data"] == {"answer": "11"}


def test_skyrl_sums_token_rewards_and_takes_the_step_from_its_folder(tmp_path):
    out = build(FIXTURES / "skyrl", tmp_path / "out")
    found = columns(table(out, "traces"), "phase", "step", "reward", "truncated")
    assert found == [("eval", 10, 1, False), ("eval", 10, 0, True)] and group_sizes(out) == [2]
    assert "the view sft has only held-out rows, in split eval" in warnings(out)


def test_evaluations_are_held_out_and_nothing_else(tmp_path):
    out = build([FIXTURES / "areal", FIXTURES / "chat"], tmp_path / "out")
    assert [row["completion"][-1]["content"] for row in view(out, "sft", "eval")] == ["23"]
    assert manifest(out)["views"]["sft"]["rows"].keys() == {"train", "eval"} and "evaluation" not in warnings(out)


def test_nemo_gym_branches_where_the_prompt_ids_change(tmp_path):
    out = build(FIXTURES / "nemo-gym", tmp_path / "out", views=["rl", "sft"], train_summaries=True)
    assert columns(view(out, "rl"), "input_ids", "logprobs", "advantage", "temperature") == [
        ([1, 2, 3, 4, 5, 11], [0, 0, -0.25, -0.5, 0, -1], 0.5, 0.7),
        ([1, 2, 3, 4], [0, 0, -0.25, -0.5], -0.5, 0.7),
        ([1, 2, 4, 5, 12], [0, 0, 0, 0, -1], -0.5, 0.7),
    ]
    first = view(out, "sft")[0]
    assert [
        said["role"] for said in first["prompt"] + first["completion"]
    ] == "system user assistant tool assistant".split()
    assert first["completion"][0]["reasoning_content"] == "Check it."


def test_nemo_rl_drops_padding_and_keeps_both_logprobs(tmp_path):
    out = build(FIXTURES / "nemo-rl", tmp_path / "out", views=["rl", "sft"], advantage="recorded")
    assert columns(view(out, "rl"), "input_ids", "logprobs", "trainer_logprobs", "advantage", "step") == [
        ([1, 2, 11, 9, 7], [0, 0, -0.5, -0.5, 0], [0, 0, -0.75, -0.75, 0], 0.5, 4),
        ([1, 2, 12, 9, 6, 14, 9], [0, 0, -0.5, -0.5, 0, -0.5, -0.5], [0, 0, -0.75, -0.75, 0, -0.75, -0.75], -0.5, 4),
    ]
    assert trained(out) == ["23", "11"] and group_sizes(out) == [3, 1]


def test_token_rows_keep_their_text_and_the_ids_that_chat_gives(tmp_path):
    out = build(FIXTURES / "token-rows", tmp_path / "out", views=["rl", "sft"])
    assert columns(view(out, "rl"), "step", "advantage") == [(1, 0.5), (1, -0.5), (2, 0.5), (2, -0.5)]
    assert trained(out) == ["12", "11", "12", "14"] * 2
    first = json.loads((FIXTURES / "token-rows/step_1.jsonl").read_text().splitlines()[0])
    assert table(out, "traces")[0]["trace_id"] == stable_id("token-rows/step_1.jsonl", 1, first)


def test_token_rows_come_back_exactly_in_any_layout(tmp_path):
    rng, rows, expected = random.Random(0), [], []
    for _ in range(60):
        size, left = rng.choice([3, 9, 400]), rng.randrange(3)
        ids = [rng.randrange(50_000) for _ in range(size)]
        mask = [0, *(int(rng.random() < 0.6) for _ in range(size - 2)), 1]
        logprobs = [-rng.randrange(1, 64) / 8 * bit for bit in mask]
        padded = [0] * left + logprobs
        row = {
            "input_ids": [0] * left + ids,
            "attention_mask": [0] * left + [1] * size,
            "loss_mask": list(map(rng.choice([int, bool, float]), [0] * left + mask)),
            "logprobs": rng.choice([padded, padded[1:], [value for value in logprobs if value]]),
            "reward": 1,
        }
        text = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}] * rng.randrange(3)
        rows.append(row | ({"messages": text} if text else {}))
        expected.append((ids, list(map(bool, mask)), logprobs))
    out = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", views="rl")
    assert columns(view(out, "rl"), "input_ids", "loss_mask", "logprobs") == expected


def test_token_rows_that_disagree_are_rejected_or_kept_from_the_text_views(tmp_path):
    good = {"input_ids": [1, 2, 3, 4], "loss_mask": [0, 0, 0, 1], "logprobs": [0, 0, 0, -1], "reward": 1}
    few_shot = [{"role": role, "content": role} for role in ("user", "assistant") * 2]
    rows = [good | {"messages": few_shot}, good | {"loss_mask": [1]}, good | {"logprobs": [-1, -1]}]
    out = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", views=["rl", "sft"])
    assert columns(table(out, "rejects"), "line", "reason") == [
        (2, "the loss mask has 1 values for 4 token ids"),
        (3, "`logprobs` has 2 values for 4 tokens, of which 1 are sampled"),
    ]
    assert len(view(out, "rl")) == 1 and trained(out) == []


def test_a_slime_dump_is_named_and_never_loaded(tmp_path):
    logs, proof = tmp_path / "logs", tmp_path / "ran"
    logs.mkdir()
    with zipfile.ZipFile(logs / "0.pt", "w") as file:
        file.writestr("0/data.pkl", b"Vrollout_id\n0Vsamples\n0cos\nmkdir\n(V%s\ntR." % bytes(proof))
    with pytest.raises(TracemillError, match="pickle"):
        build(logs, tmp_path / "out")
    (skipped,) = manifest(build([logs, FIXTURES / "trl"], tmp_path / "out"))["skipped_files"]
    assert skipped["path"] == "logs/0.pt" and "can run code" in skipped["reason"] and not proof.exists()


def test_a_truncated_token_row_has_its_last_reply_marked_as_cut(tmp_path):
    def row(reply, *later, **ending):
        messages = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": reply}, *later]
        return {"input_ids": [1, 2], "loss_mask": [0, 1], "messages": messages, **ending}

    rows = [
        row("cut", truncated=True),
        row("also cut", finish_reason="length"),
        row("whole", truncated=False),
        row("stopped", truncated=True, finish_reason="stop"),
        row("out of turns", {"role": "user", "content": "Go on"}, truncated=True),
    ]
    out = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out")
    cut = {message["content"]: message["incomplete"] for message in table(out, "messages") if message["incomplete"]}
    assert cut == dict.fromkeys(["cut", "also cut"], "a reply was cut at a token limit")
    assert [trace["truncated"] for trace in table(out, "traces")] == [True, True, False, True, True]
