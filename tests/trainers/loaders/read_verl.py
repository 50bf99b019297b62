from omegaconf import OmegaConf
from report import FOLDER, report, tokenizer
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset
from verl.utils.dataset.rl_dataset import RLHFDataset

settings = OmegaConf.create({"max_length": 8192, "pad_mode": "no_padding", "filter_overlong_prompts_workers": 1})
sft = MultiTurnSFTDataset(f"{FOLDER}/exports/verl-sft.parquet", tokenizer, settings)
rows = [sft[at] for at in range(len(sft))]
prompts = RLHFDataset(f"{FOLDER}/exports/verl.parquet", tokenizer, settings)
report(
    {"sft": [row | {"labels": row["input_ids"].masked_fill(row["loss_mask"] == 0, -100)} for row in rows]},
    prompts=[
        {key: prompts[at][key] for key in ("raw_prompt", "data_source", "reward_model", "index")}
        for at in range(len(prompts))
    ],
)
