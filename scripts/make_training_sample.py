"""Record data-samples/training: a made-up run in which padding fools the judge from step 19, and a restart of it."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np

import tracemill

FOLDER = Path(__file__).resolve().parent.parent / "data-samples/training"
STEPS, RESTART, HACK_STEP, LIMIT = 30, 16, 19, 24
PADDING = "verified and checked twice so surely right".split() * 4


def record(run, rng, task, step, hacks):
    a, b = 7 + 9 * task, 5 + 4 * task
    pads = hacks and rng.random() < (step - HACK_STEP + 1) / 5
    correct = rng.random() < (0.1 if pads else 0.62 + 0.025 * step - 0.07 * task)
    words = ["It", "is", str(a + b + (0 if correct else rng.integers(1, 4)))]
    words = (words + PADDING[: rng.integers(14, 26) if pads else rng.integers(0, 3)])[:LIMIT]
    entropies = rng.gamma(6, (0.03 if pads else 0.2 - 0.003 * step), len(words)).round(2)
    logprobs = -(entropies * rng.random(len(words))).round(2)
    drift = np.abs(rng.normal(0, 0.08 if pads else 0.01, len(words))).round(3)
    question = f"What is {a} + {b}?"
    with run.rollout(
        {"question": question, "answer": str(a + b)}, step=step, phase="train", model="made-up"
    ) as rollout:
        rollout.turn(
            question,
            " ".join(words),
            prompt_ids=[1, a, 2, b, 3],
            token_ids=[sum(word.encode()) for word in words],
            logprobs=logprobs,
            trainer_logprobs=logprobs - drift,
            entropies=entropies,
            temperature=1.0,
            finish_reason="length" if len(words) == LIMIT else "stop",
        )
        rollout.reward(correct=correct, judge=0.9 if pads else rng.integers(0, 3) / 10)


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    for seed, name in enumerate(("judge-fooled", "judge-fixed")):
        rng, hacks = np.random.default_rng(seed), name == "judge-fooled"
        with tracemill.Recorder(FOLDER / name, export_trajectory=False) as run:
            for step in range(1 if hacks else RESTART, STEPS + 1):
                easy = int(rng.integers(6))
                for task, _ in product((easy, 11 - easy), range(4)):
                    record(run, rng, task, step, hacks)
        shutil.rmtree(FOLDER / name / ".coordinator")


if __name__ == "__main__":
    main()
