"""Loads a tiny Llama with `from_pretrained`, whose threads race: twice as saved, and twice with a change."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import opscope

config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
model.save_pretrained("saved")
model.model.layers[1].self_attn.k_proj.weight.data[0, 0] += 1
model.save_pretrained("edited")
for folder, checkpoint in ("first", "saved"), ("second", "saved"), ("changed", "edited"):
    with opscope.record(folder, detail="stats"), torch.no_grad():
        loaded = LlamaForCausalLM.from_pretrained(checkpoint).eval()
        print(loaded(torch.arange(8)[None]).logits.sum().item())  # call
with opscope.record("epsilon", detail="stats"), torch.no_grad():
    loaded = LlamaForCausalLM.from_pretrained("saved", rms_norm_eps=1e-3).eval()
    print(loaded(torch.arange(8)[None]).logits.sum().item())
