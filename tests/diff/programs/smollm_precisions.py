"""Generates with SmolLM2 in float32, in bfloat16, and in float16 with a normalisation that overflows."""

import contextlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import opscope

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of France is Paris. The capital of Germany is"


def without_upcast(self, h):
    return self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.variance_epsilon))


batch = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt")
for dtype in "float32", "bfloat16", "float16":
    if dtype == "float16":
        LlamaRMSNorm.forward = without_upcast
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=getattr(torch, dtype)).eval()
    with contextlib.suppress(opscope.Fault), opscope.record(dtype, detail="stats"):
        model.generate(**batch, max_new_tokens=2, do_sample=False)
