from omegaconf import OmegaConf
from report import FOLDER, card_settings, report, tokenizer
from verl.utils.dataset.dataset_utils import SFTTensorCollator
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.utils.import_utils import load_extern_object


def labelled(ids, mask):
    return {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100)}


settings = OmegaConf.create({"max_length": 8192, "pad_mode": "no_padding", "filter_overlong_prompts_workers": 1})
sft = MultiTurnSFTDataset(f"{FOLDER}/exports/verl-sft.parquet", tokenizer, settings)
rows = [sft[at] for at in range(len(sft))]
prompts = RLHFDataset(f"{FOLDER}/exports/verl.parquet", tokenizer, settings)

# These are the steps of verl's SFT trainer, which itself imports only with a GPU's packages.
(line,) = card_settings("exports/verl-tokens.parquet")
data = OmegaConf.merge(settings, OmegaConf.from_dotlist(line.split()).data)
tokens = load_extern_object(data.custom_cls.path, data.custom_cls.name)(
    parquet_files=data.train_files, tokenizer=tokenizer, config=data, processor=None, max_samples=-1
)
batch = SFTTensorCollator(data.pad_mode)([tokens[at] for at in range(len(tokens))])
assert {key: value.dtype for key, value in batch.items()} == {key: value.dtype for key, value in rows[0].items()}
assert [row.tolist() for row in batch["position_ids"]] == [list(range(len(row))) for row in batch["input_ids"]]
assert max(map(len, batch["input_ids"])) <= data.max_token_len_per_gpu
report(
    {
        "sft": [labelled(row["input_ids"], row["loss_mask"]) for row in rows],
        "tokens": list(map(labelled, batch["input_ids"].unbind(), batch["loss_mask"].unbind())),
    },
    prompts=[
        {key: prompts[at][key] for key in ("raw_prompt", "data_source", "reward_model", "index")}
        for at in range(len(prompts))
    ],
)
