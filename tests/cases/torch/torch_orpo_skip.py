import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 6))
opt = torch.optim.AdamW(model.parameters(), lr=0.05)
prompts = torch.arange(8)
good, bad = prompts % 6, (prompts + 1) % 6


def log_odds(logp):
    return logp - torch.log1p(-logp.exp())


updates = 0
for step in range(30):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits = model(prompts)
    logps = logits.log_softmax(-1)
    won, lost = logps[prompts, good], logps[prompts, bad]
    loss = -won.mean() - 0.1 * F.logsigmoid(log_odds(won) - log_odds(lost)).mean()
    opt.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if torch.isfinite(norm):
        opt.step()
        updates += 1
    if step % 5 == 4:
        print(step, "loss", loss.item(), "updates", updates)
