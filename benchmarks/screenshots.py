"""Build logs that are mostly screenshots, and print the time, the peak memory and the sizes.

Half of the bytes are Base64 in a JSONL file, and half are files beside ATIF trajectories. Every screenshot differs and
is noise, so that neither storing it once nor compression saves anything.
"""

import argparse
import base64
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from compare import check, megabytes, rows_in
from measure import SCRIPTS, measure
from PIL import Image

STEPS = 20


def screenshots():
    """Yields PNG files of 1280 x 720 pixels and about 300 kB."""
    rng, pixels = np.random.default_rng(0), np.zeros((720, 1280), np.uint8)
    while True:
        pixels[:230] = rng.integers(0, 256, (230, 1280), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
        yield file.getvalue()


def write_logs(folder: Path, size: float) -> int:
    """Writes about this many bytes, and returns the number of screenshots."""
    shots, count, written = screenshots(), 0, 0
    folder.mkdir()
    with open(folder / "chats.jsonl", "w") as file:
        while written < size / 2:
            turns = []
            for step in range(STEPS):
                url = f"data:image/png;base64,{base64.b64encode(next(shots)).decode()}"
                turns.append({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]})
                turns.append({"role": "assistant", "content": f"click({count}, {step})"})
            written += file.write(json.dumps({"messages": turns}) + "\n")
            count += STEPS
    while written < size:
        (trial := folder / f"trial-{count}").mkdir()
        steps = []
        for step in range(STEPS):
            written += (trial / f"{step}.png").write_bytes(next(shots))
            image = {"type": "image", "source": {"media_type": "image/png", "path": f"{step}.png"}}
            steps.append({"step_id": 2 * step + 1, "source": "user", "message": [image]})
            steps.append({"step_id": 2 * step + 2, "source": "agent", "message": f"click({count}, {step})"})
        log = {"schema_version": "ATIF-v1.6", "session_id": trial.name, "agent": {"name": "a", "version": "1"}}
        (trial / "trajectory.json").write_text(json.dumps(log | {"steps": steps}))
        count += STEPS
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=2000)
    size = parser.parse_args().megabytes * 1e6
    with tempfile.TemporaryDirectory() as scratch:
        logs, out = Path(scratch, "logs"), Path(scratch, "out")
        count = write_logs(logs, size)
        print(f"{count:,} screenshots in {megabytes(logs):,.0f} MB of logs")
        for flags in ([], ["--view", "vision", "--max-images", "2"]):
            took = measure(SCRIPTS / "build-dataset", logs, "-o", out, "--workers", 2, "--fresh", *flags)
            check("media", sum(pq.read_metadata(file).num_rows for file in out.glob("tables/media/*")), count)
            check("vision", rows_in(out / "data/vision"), count if flags else 0)
            sizes = f"tables {megabytes(out / 'tables'):,.0f} MB, folder {megabytes(out):,.0f} MB"
            print(" ".join(flags) or "default", f"{took.cpu_seconds:.0f} CPU s, peak {took.peak_mb:.0f} MB, {sizes}")


if __name__ == "__main__":
    main()
