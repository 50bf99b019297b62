"""A real model and a real trainer, each for a few tokens."""

import numpy as np
import pytest
from support import build, needs_module, table, view

import tracemill

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def transformers(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    needs_module("torch").manual_seed(0)
    return needs_module("transformers")


def test_one_step_of_trl_is_read_with_its_scores_groups_and_advantages(transformers, tmp_path):
    trl, datasets = needs_module("trl"), needs_module("datasets")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    given = []

    def length(completions, **_):
        given.extend(completion[0]["content"] for completion in completions)
        return [float(len(completion[0]["content"])) for completion in completions]

    def never(completions, **_):
        return [None] * len(completions)

    settings = trl.GRPOConfig(
        output_dir=str(tmp_path / "grpo"),
        **{"max_steps": 1, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4},
        **{"log_completions": True, "logging_steps": 1, "scale_rewards": "none", "save_strategy": "no"},
        **{"use_cpu": True, "bf16": False, "report_to": "none"},
    )
    prompts = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in ("a?", "b?")])
    trl.GRPOTrainer(str(tmp_path / "model"), [length, never], settings, prompts, processing_class=tokenizer).train()

    with pytest.warns(UserWarning, match="--reward NAME: length, never"):
        tracemill.build(tmp_path / "grpo/completions", tmp_path / "out")
    out = build(tmp_path / "grpo", tmp_path / "out", reward="length")
    assert [row["completion"][0]["content"] for row in view(out, "sft")] == given and len(given) == 4
    traces = table(out, "traces")
    assert [(trace["step"], trace["reward"]) for trace in traces] == [(1, len(text)) for text in given]
    for trace in traces:
        group = [other["reward"] for other in traces if other["group_id"] == trace["group_id"]]
        assert len(group) == 2 and trace["advantage"] == pytest.approx(trace["reward"] - np.mean(group))
