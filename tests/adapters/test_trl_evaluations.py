"""TRL writes its evaluations to the files of its training batches. `trainer_state.json` tells them apart."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import build, manifest, needs_module, table, write_jsonl


def write_steps(run, *batches, first=1):
    """Each batch is its prompts. A prompt has two rollouts."""
    (run / "completions").mkdir(parents=True)
    for step, prompts in enumerate(batches, first):
        rows = [
            {"step": step, "prompt": prompt, "completion": f"a{n}", "right": float(n), "advantage": n - 0.5}
            for prompt in prompts
            for n in (0, 1)
        ]
        pq.write_table(pa.Table.from_pylist(rows), run / f"completions/completions_{step:05d}.parquet")


def write_state(folder, step, *evaluations, mean=0.5, **fields):
    history = [{"step": n, "loss": 0.0, "rewards/right/mean": mean} for n in range(1, step + 1)]
    write_jsonl(
        folder / "trainer_state.json", [{"global_step": step, "log_history": [*history, *evaluations], **fields}]
    )


def evaluation(step, prompts, prefix="eval"):
    return {"step": step, f"{prefix}_runtime": 0.5, f"{prefix}_samples_per_second": prompts / 0.5}


def held_out(out):
    return "".join(dict.fromkeys(trace["opening"] for trace in table(out, "traces") if trace["held_out"] == "eval"))


def warnings(out):
    return " ".join(manifest(out)["warnings"])


@pytest.mark.parametrize(
    ("entries", "held"),
    [
        ([], ""),
        ([evaluation(2, 9)], "cXY"),
        ([evaluation(2, 2)], "XY"),
        ([evaluation(2, 1, "eval_one"), evaluation(2, 1, "eval_two")], "XY"),
        ([evaluation(2, 2, "test")], "XY"),
        ([{"step": 2, "eval_loss": 0.1}], "cXY"),
    ],
)
def test_the_state_says_which_rows_are_an_evaluation(tmp_path, entries, held):
    write_steps(run := tmp_path / "run", "abc", "cXY", "def")
    write_state(run / "checkpoint-1", 1)
    write_state(run / "checkpoint-3", 3, *entries)
    out = build(run, tmp_path / "out")
    assert held_out(out) == held and warnings(out) == "" and manifest(out)["unrecognised"] == []
    assert all(trace["phase"] == (trace["held_out"] or "train") for trace in table(out, "traces"))


def test_a_step_that_generates_nothing_logs_the_evaluation_again(tmp_path):
    write_steps(run := tmp_path / "run", "bX", "bX", "cd")
    write_state(run, 3, evaluation(1, 1))
    out = build(run, tmp_path / "out")
    assert [trace["phase"] for trace in table(out, "traces")][::2] == ["train", "eval"] * 2 + ["train"] * 2


def test_steps_after_the_last_state_are_named(tmp_path):
    write_steps(run := tmp_path / "run", "ab", "XY", "cd", "XZ", "ef")
    write_state(run / "checkpoint-2", 2, evaluation(2, 2), eval_steps=2)
    out = build(run, tmp_path / "out")
    assert held_out(out) == "XYZ"
    assert "hold one: 3, 5. They are taken for training" in warnings(out) and "hold one: 4. They prob" in warnings(out)


def test_an_evaluation_after_the_last_checkpoint_shows_in_the_means(tmp_path):
    write_steps(run := tmp_path / "run", "ab", "XY")
    write_state(run / "checkpoint-2", 2, mean=0.25)
    out = build(run, tmp_path / "out")
    assert held_out(out) == "XY" and "hold one: 2." in warnings(out)


@pytest.mark.parametrize("state", [None, '{"log_history": [', "[]", '{"log_history": []}'])
def test_without_a_sound_state_only_step_0_is_known(tmp_path, state):
    write_steps(run := tmp_path / "run", "XY", "ab", "cd", first=0)
    if state:
        (run / "trainer_state.json").write_text(state)
    out = build(run, tmp_path / "out")
    assert held_out(out) == "XY" and "hold one: 1, 2." in warnings(out)
    write_state(run, 2, evaluation(2, 2))
    assert held_out(build(run, out)) == "XYcd"


def test_what_trl_really_writes(tmp_path):
    trl, transformers, datasets, tokenizers = map(needs_module, ("trl", "transformers", "datasets", "tokenizers"))
    words = ["<pad>", "<eos>", "train", "exam", *"0123456789"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), **sizes))
    settings = trl.GRPOConfig(
        output_dir=str(tmp_path / "run"),
        per_device_train_batch_size=6,
        per_device_eval_batch_size=2,
        num_generations=2,
        num_iterations=2,
        max_completion_length=3,
        max_steps=5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        log_completions=True,
        report_to="none",
        use_cpu=True,
        bf16=False,
    )

    def length(completions, **_):
        return [float(len(text)) for text in completions]

    def prompts(word, count):
        return datasets.Dataset.from_dict({"prompt": [f"{word} {n}" for n in range(count)]})

    data = {"train_dataset": prompts("train", 9), "eval_dataset": prompts("exam", 2)}
    trl.GRPOTrainer(model, length, settings, processing_class=tokenizer, **data).train()
    traces = table(build(tmp_path / "run", tmp_path / "out"), "traces")
    assert {(trace["opening"].split()[0], trace["phase"]) for trace in traces} == {("train", "train"), ("exam", "eval")}
    assert {trace["step"] for trace in traces if trace["phase"] == "eval"} == {3, 4, 5}
