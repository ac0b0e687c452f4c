"""Sampling from t5-small. With `bug`, one feed-forward layer has weights large enough to overflow."""

import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
if sys.argv[1:] == ["bug"]:
    model.decoder.block[2].layer[2].DenseReluDense.wo.weight.data *= 1e36
prompts = ["translate English to German: The house is small.", "summarize: It rained."]
batch = tokenizer(prompts, padding=True, return_tensors="pt")
tokens = model.generate(**batch, do_sample=True, top_k=20, top_p=0.9, min_new_tokens=3, max_new_tokens=8)
print("result", tokens.tolist())
