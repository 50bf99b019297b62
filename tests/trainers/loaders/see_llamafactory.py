from llamafactory.data import SFTDataCollatorWith4DAttentionMask, get_dataset, get_template_and_fix_tokenizer
from llamafactory.hparams import DataArguments, ModelArguments
from llamafactory.model import load_tokenizer
from report import FOLDER, MODEL, pixels_of, report
from transformers import Seq2SeqTrainingArguments

model = ModelArguments(MODEL)
loaded = load_tokenizer(model)
data = DataArguments(dataset_dir=f"{FOLDER}/exports", dataset="sharegpt", template="llava", cutoff_len=8192)
template = get_template_and_fix_tokenizer(loaded["tokenizer"], data)
settings = Seq2SeqTrainingArguments("unused", use_cpu=True, report_to="none")
rows = get_dataset(template, model, data, settings, "sft", **loaded)["train_dataset"]
collate = SFTDataCollatorWith4DAttentionMask(template=template, **loaded)
# The collator makes up an image for a batch that has none.
report({"rows": rows}, pixels=[pixels_of(collate([row])) if row["images"] else [] for row in rows])
