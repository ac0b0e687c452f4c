import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

source = torch.randn(512, 5, 4)
target = source.flip(1)[:, :2].flatten(1)
encoder = nn.GRU(4, 20, batch_first=True)
decoder = nn.Linear(20, 8)
encoder_opt = torch.optim.Adam(encoder.parameters(), lr=5e-3)
decoder_opt = torch.optim.Adam(decoder.parameters(), lr=5e-3)


def train_batch(src, tgt):
    encoder_opt.zero_grad()
    encoder_opt.zero_grad()
    _, state = encoder(src)
    loss = F.mse_loss(decoder(state[0]), tgt)
    loss.backward()
    encoder_opt.step()
    decoder_opt.step()
    return loss.item()


for step in range(50):
    rows = torch.randint(512, (24,))
    last = train_batch(source[rows], target[rows])
print("loss", last)
