import torch
from torch import nn

torch.manual_seed(0)
V = 16
policy = nn.Sequential(nn.Embedding(V, 16), nn.Linear(16, V))
opt = torch.optim.AdamW(policy.parameters(), lr=1e-2)
judges = [
    lambda t, s: float(sum(s) % 3) if t == 0 else None,
    lambda t, s: s.count(4) * 1.0 if t == 1 else None,
    lambda t, s: len(set(s)) / 6 if t == 2 else None,
]
log = []
for step in range(6):
    tasks = [0] * 4 + [1] * 4
    prev = torch.randint(0, V, (8, 6))
    logits = policy(prev)
    logits = logits.masked_fill(logits < logits.topk(8).values[..., -1:], -torch.inf)
    dist = torch.distributions.Categorical(logits=logits)
    picks = dist.sample()
    raw = [[j(t, s) for j in judges] for t, s in zip(tasks, picks.tolist())]
    scores = torch.tensor([[torch.nan if r is None else r for r in row] for row in raw])
    reward = (scores * torch.tensor([1.0, 0.5, 0.2])).nansum(1).view(2, 4)
    adv = ((reward - reward.mean(1, True)) / (reward.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    loss = -(dist.log_prob(picks) * adv).mean() - 0.01 * dist.entropy().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    per_judge = [scores[:, i].nanmean().item() for i in range(3)]
    log.append({f"judge{i}": round(v, 2) for i, v in enumerate(per_judge) if v == v})
    print(step, loss.item(), log[-1])
