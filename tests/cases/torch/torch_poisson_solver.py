import torch
from torch import nn

torch.manual_seed(228)
k = torch.fft.fftfreq(8, 1 / 8, dtype=torch.float64)
laplacian = -(k[:, None].square() + k.square())
model = nn.Conv2d(1, 1, 5, padding=2, padding_mode="circular").double()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)

for step in range(5):
    source = torch.randn(4, 1, 8, 8, dtype=torch.float64)
    spectrum = torch.fft.fft2(source) / laplacian
    torch.view_as_real(spectrum)[..., 0, 0, :].zero_()
    potential = torch.fft.ifft2(spectrum).real
    loss = nn.functional.mse_loss(model(source), potential)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
