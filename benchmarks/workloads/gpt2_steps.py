"""Usage: gpt2_steps.py. Fine-tunes distilgpt2, which it downloads."""

import torch
from timing import report
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
tokens = torch.randint(model.config.vocab_size, (2, 128))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)


def step():
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()


report(step)
