import tempfile
from transformers import Trainer, TrainingArguments
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
rows = [{"input_ids": torch.randint(1, 40, (6,)), "labels": torch.tensor(i % 2)} for i in range(48)]
rows[34]["input_ids"] = torch.zeros(6, dtype=torch.long)
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 8), nn.Linear(8, 2)
    def forward(self, input_ids, labels):
        real = input_ids.ne(0).unsqueeze(-1).float()
        n_tokens = real.sum(1)
        pooled = (self.embed(input_ids) * real).sum(1) / n_tokens
        return {"loss": F.cross_entropy(self.head(pooled), labels)}
args = TrainingArguments(tempfile.mkdtemp(dir="."), per_device_train_batch_size=4, gradient_accumulation_steps=3,
                         num_train_epochs=1, report_to=[], save_strategy="no", use_cpu=True, disable_tqdm=True)
Trainer(Classifier(), args, train_dataset=rows).train()
