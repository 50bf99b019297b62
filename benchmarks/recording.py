"""Measures the size and CPU time of one long recorded rollout whose template drops earlier reasoning."""

import tempfile
import time
from pathlib import Path

import tracemill


def record(folder: str, turns: int) -> None:
    messages, prompt = [{"role": "user", "content": "Begin."}], list(range(1000, 1050))
    with tracemill.Recorder(folder) as run, run.rollout() as rollout:
        for turn in range(turns):
            thought, answer = list(range(2000, 2020)), list(range(3000 + turn, 3010 + turn))
            arrays = {"prompt_ids": prompt, "token_ids": thought + answer, "logprobs": [-1.0] * 30}
            rollout.turn(messages, f"<think>t</think>answer {turn}", **arrays)
            messages += [{"role": "assistant", "content": f"answer {turn}"}, {"role": "user", "content": "more"}]
            prompt += [*answer, 5, 6, 7, 8, 9]


if __name__ == "__main__":
    for turns in (2000, 8000):
        with tempfile.TemporaryDirectory() as folder:
            record(folder, 1)
            start = time.process_time()
            record(folder, turns)
            seconds = time.process_time() - start
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            print(f"{turns:,} turns: {size / 1e6:.1f} MB, {seconds:.2f} CPU seconds")
