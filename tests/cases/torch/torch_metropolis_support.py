import torch

torch.manual_seed(229)


def log_density(x):
    inside = 1.5 * x.log() - 2 * x
    return torch.where(x > 0, inside, float("-inf"))


state = torch.rand(32) + 0.1
current = log_density(state)
for step in range(20):
    proposal = state + 1.5 * torch.randn(32)
    proposed = log_density(proposal)
    accept = torch.rand(32).log() < proposed - current
    state = torch.where(accept, proposal, state)
    current = torch.where(accept, proposed, current)
    if step % 5 == 4:
        print(f"step {step} mean {state.mean().item():.3f} accepted {accept.float().mean().item():.2f}")
