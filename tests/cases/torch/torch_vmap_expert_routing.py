import torch

torch.manual_seed(233)
params = {"gate": torch.randn(5, 4) * 0.3, "experts": torch.randn(5, 4) * 0.3}


def sample_loss(params, x):
    logits = x @ params["gate"]
    top, chosen = logits.topk(2)
    routed = torch.full_like(logits, float("-inf")).scatter(0, chosen, top)
    pred = (routed.softmax(0) * (x @ params["experts"])).sum()
    return (pred - x[0]).square()


per_sample = torch.func.vmap(torch.func.grad_and_value(sample_loss), in_dims=(None, 0))
for step in range(5):
    grads, losses = per_sample(params, torch.randn(8, 5))
    norms = sum(g.square().sum((1, 2)) for g in grads.values()).sqrt()
    factor = (1.0 / norms).clamp(max=1.0)[:, None, None]
    params = {k: p - 0.1 * (factor * grads[k]).mean(0) for k, p in params.items()}
    print(f"step {step} loss {losses.mean().item():.4f}")
