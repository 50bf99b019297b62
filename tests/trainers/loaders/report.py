"""Each script beside this one gives a built folder to one trainer's own loader: SCRIPT FOLDER MODEL RESULT."""

import json
import re
import sys
from pathlib import Path

from transformers import AutoTokenizer

FOLDER, MODEL, RESULT = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def card_settings(path):
    """Returns what the folder's card puts in code marks after it names this export."""
    line = next(line for line in Path(FOLDER, "README.md").read_text().splitlines() if line.startswith(f"`{path}"))
    return re.findall("`([^`]+)`", line.replace("FOLDER", FOLDER))[1:]


def pixels_of(inputs):
    """The first value of each image that the model would be given."""
    return [round(float(image[0, 0, 0])) for image in inputs.get("pixel_values", ())]


def report(datasets, **more):
    """For each row, its text and the text in the loss."""

    def texts(row):
        return tokenizer.decode(row["input_ids"]), tokenizer.decode([int(n) for n in row["labels"] if n != -100])

    Path(RESULT).write_text(json.dumps({name: list(map(texts, rows)) for name, rows in datasets.items()} | more))
