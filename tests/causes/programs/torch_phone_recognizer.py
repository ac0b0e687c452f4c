import random
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(0)
random.seed(2)
shapes = [(random.randint(60, 120), random.randint(3, 7)) for _ in range(40)]
shapes[17] = (72, 21)
corpus = [(torch.randn(frames, 13), torch.randint(1, 30, (phones,))) for frames, phones in shapes]
usable = [i for i, (feats, text) in enumerate(corpus) if len(feats) >= 2 * len(text) + 1]
usable.sort(key=lambda i: len(corpus[i][0]))
buckets = [usable[i:i + 4] for i in range(0, len(usable), 4)]
random.shuffle(buckets)

def collate(items):
    feats, texts = zip(*items)
    return pad_sequence(feats, batch_first=True), torch.tensor([len(f) for f in feats]), torch.cat(texts), torch.tensor([len(t) for t in texts])

class Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(13, 24, 3, 2, 1), nn.GELU(), nn.Conv1d(24, 24, 3, 2, 1), nn.GELU())
        self.out = nn.Linear(24, 30)

    def forward(self, feats, lengths):
        hidden = self.front(feats.transpose(1, 2)).permute(2, 0, 1)
        lengths = (lengths + 3) // 4
        return self.out(hidden).log_softmax(-1), lengths

model, criterion = Recognizer(), nn.CTCLoss()
opt = torch.optim.AdamW(model.parameters(), 1e-3)
for step, (feats, frames, texts, phones) in enumerate(DataLoader(corpus, batch_sampler=buckets, collate_fn=collate)):
    scores, frames = model(feats, frames)
    loss = criterion(scores, texts, frames, phones)
    (loss / 2).backward()
    if step % 2 == 1:
        opt.step()
        opt.zero_grad()
    print(step, loss.item())
