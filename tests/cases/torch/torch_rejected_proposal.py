# A sampler refuses proposals of infinite energy.
import torch

torch.manual_seed(0)


def energy_and_slope(x):
    x = x.detach().requires_grad_()
    energy = x * x / 2 - torch.relu(x).log()  # no probability below zero
    return energy.detach(), torch.autograd.grad(energy, x)[0]


x, accepted = torch.tensor(1.0), 0
energy, slope = energy_and_slope(x)
for _ in range(50):  # Langevin sampling: a proposal of infinite energy is refused
    y = x - 0.5 * slope + torch.randn(())
    new_energy, new_slope = energy_and_slope(y)
    if not torch.isfinite(new_energy):
        continue
    there, back = y - x + 0.5 * slope, x - y + 0.5 * new_slope
    if torch.rand(()).log() < energy - new_energy + (there**2 - back**2) / 2:
        x, energy, slope, accepted = y, new_energy, new_slope, accepted + 1
print("accepted", accepted, "last", x.item())
