"""Time one training step on the `rl` rows of a rollout, and on its `rl-tree` row. See docs/training-runs.md."""

import argparse
import tempfile
import time
import warnings

import torch
from transformers import AutoModelForCausalLM

import tracemill


def record(folder, turns, prompt_tokens, thought_tokens, kept_tokens):
    """Records one rollout whose later prompts keep only the end of each reply."""
    with tracemill.Recorder(folder) as run, run.rollout() as rollout:
        messages, prompt = [{"role": "user", "content": "go"}], list(range(1000, 1000 + prompt_tokens))
        for turn in range(turns):
            answer = [100 + turn] * kept_tokens
            rollout.turn(
                messages, f"<think>t</think>{turn}", prompt_ids=prompt, token_ids=[7] * thought_tokens + answer
            )
            messages = [*messages, {"role": "assistant", "content": str(turn)}, {"role": "user", "content": "more"}]
            prompt = [*prompt, *answer, 8]
        rollout.reward(1)


def step(model, rows):
    """Returns the CPU seconds of a forward and backward pass over each row, with no padding."""
    started = time.process_time()
    for row in rows.iter_slices(1):
        batch = tracemill.collate(row)
        trained = batch["loss_mask"][0]
        logits = model(**batch, logits_to_keep=batch["logit_index"][0, trained]).logits[0]
        torch.nn.functional.cross_entropy(logits, batch["input_ids"][0, trained], reduction="sum").backward()
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=128, help="tokens of the first prompt")
    parser.add_argument("--thought", type=int, default=24, help="tokens of each reply that later prompts drop")
    parser.add_argument("--kept", type=int, default=16, help="tokens of each reply that they keep")
    given = parser.parse_args()

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as home:
        record(f"{home}/run", given.turns, given.prompt, given.thought, given.kept)
        data = tracemill.build(f"{home}/run", f"{home}/out", views=["rl", "rl-tree"], workers=1)
        step(model, data.view("rl").head(1).collect())
        for name in ("rl", "rl-tree"):
            rows = data.view(name).collect()
            print(f"{name:8} {rows.height} rows, {rows['num_tokens'].sum():,} tokens, {step(model, rows):.1f} CPU s")


if __name__ == "__main__":
    main()
