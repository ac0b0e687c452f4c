import torch

torch.manual_seed(3)


def potential(q):
    return (q - 0.5 * q.log() + 0.3 * q.sqrt()).sum()


def force(q):
    q = q.detach().requires_grad_(True)
    potential(q).backward()
    return -q.grad


def leapfrog(q, p, eps=0.2, steps=10):
    p = p + 0.5 * eps * force(q)
    for k in range(steps):
        q = q + eps * p
        p = p + (eps if k < steps - 1 else eps / 2) * force(q)
    return q, p


q, draws, divergent = torch.ones(2), [], 0
for _ in range(30):
    p = torch.randn(2)
    q_new, p_new = leapfrog(q, p)
    delta = potential(q_new) + p_new.dot(p_new) / 2 - potential(q) - p.dot(p) / 2
    if torch.isnan(delta):
        divergent += 1
    elif torch.rand(()) < torch.exp(-delta):
        q = q_new
    draws.append(q)
print("divergent", divergent, "mean", torch.stack(draws).mean(0))
