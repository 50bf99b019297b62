from axolotl.utils.data.shared import load_dataset_with_config
from axolotl.utils.data.wrappers import get_dataset_wrapper
from axolotl.utils.dict import DictDefault
from axolotl.utils.schemas.datasets import SFTDataset
from report import FOLDER, report, tokenizer

ENTRIES = {
    "openai": {"path": f"{FOLDER}/exports/openai.jsonl", "type": "chat_template", "message_field_training": "weight"},
    "sft-tokens": {"path": FOLDER, "name": "sft-tokens", "split": "train", "type": None},
}
settings, found = DictDefault(sequence_len=8192, train_on_inputs=False), {}
for name, entry in ENTRIES.items():
    config = DictDefault(SFTDataset(**entry).model_dump(exclude_none=True))
    rows = load_dataset_with_config(config, False)
    found[name], _ = get_dataset_wrapper(config, tokenizer, settings, config.type, rows)
report(found)
