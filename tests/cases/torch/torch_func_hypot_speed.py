import torch

torch.manual_seed(214)
params = {"mix": torch.randn(2, 2), "gain": torch.ones(())}
moves = torch.randn(6, 8, 2)
moves[3, 4] = 0
speed_limit = torch.tensor([2.0, float("inf")]).repeat(4)


def objective(params, move):
    dx, dy = (move @ params["mix"]).unbind(-1)
    speed = torch.hypot(dx, dy)
    capped = torch.minimum(speed * params["gain"], speed_limit)
    return (capped - 1).square().mean()


for step, move in enumerate(moves):
    grads, loss = torch.func.grad_and_value(objective)(params, move)
    params = {name: value - 0.05 * grads[name] for name, value in params.items()}
    print(f"step {step} loss {loss.item():.4f}")
