import torch
from figures import BAD_STEP, FIRST_SCALE, STEPS, WEIGHTS, batch, rate, record_all


def train(update, device="cpu", **options):
    model = torch.nn.Linear(3, 1, bias=False)
    model.weight.data = torch.tensor(WEIGHTS.T)
    optimizer, updates = torch.optim.SGD(model.to(device).parameters(), lr=1, **options), 0
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = rate(updates)
        optimizer.zero_grad()
        update(model(torch.tensor(batch(step), device=device)).square().mean(), model, optimizer)
        updates += step != BAD_STEP
    return model.weight.detach().cpu()


def scaled(**options):
    scaler = torch.amp.GradScaler(options.get("device", "cpu"), init_scale=FIRST_SCALE)

    def update(loss, _model, optimizer):
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return train(update, **options)


def fused():
    return scaled(fused=True)


def clipped():
    def update(loss, model, optimizer):
        (loss * FIRST_SCALE).backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()

    return train(update)


def clipped_in_two_calls():
    """As Accelerate does it. The norm of the weights is no gradient norm."""

    def update(loss, model, optimizer):
        (loss * FIRST_SCALE).backward()
        torch.nn.utils.get_total_norm(list(model.parameters()))
        if (norm := torch.nn.utils.get_total_norm([model.weight.grad])).isfinite():
            torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
            optimizer.step()

    return train(update)


if __name__ == "__main__":
    record_all(scaled, fused, clipped, clipped_in_two_calls)
