from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.hparams import DataArguments, ModelArguments
from report import FOLDER, MODEL, report, tokenizer
from transformers import Seq2SeqTrainingArguments

found = {}
for name in ("qwen3", "default"):
    data = DataArguments(dataset_dir=f"{FOLDER}/exports", dataset="sharegpt", template=name, cutoff_len=8192)
    template = get_template_and_fix_tokenizer(tokenizer, data)
    settings = Seq2SeqTrainingArguments("unused", use_cpu=True, report_to="none")
    found[name] = get_dataset(template, ModelArguments(MODEL), data, settings, "sft", tokenizer)["train_dataset"]
report(found)
