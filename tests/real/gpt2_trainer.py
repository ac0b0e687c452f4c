"""A few steps of distilgpt2 under the Hugging Face Trainer. With `bug`, one block's activation takes a bad root."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
texts = ["The loss went down.", "A tensor is an array with a device.", "Hello there.", "Masks hide the future."]
batch = tokenizer(texts, padding=True, return_tensors="pt")
rows = [
    {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
]


class RootActivation(torch.nn.Module):
    def forward(self, x):
        return x.sigmoid() * x.sqrt()  # planted


if sys.argv[1:] == ["bug"]:
    model.transformer.h[3].mlp.act = RootActivation()
arguments = TrainingArguments(
    "output",
    max_steps=3,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
trainer = Trainer(model=model, args=arguments, train_dataset=rows)
print("result", trainer.train().training_loss.hex())
