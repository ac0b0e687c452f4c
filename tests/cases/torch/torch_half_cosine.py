import torch

torch.manual_seed(15)


class Retriever(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.nn.functional.normalize(torch.randn(5, 8), dim=1))

    def forward(self, queries):
        squares = queries * queries
        energy = squares.sum(1, keepdim=True)
        return (queries / energy.sqrt()) @ self.keys.T


queries = torch.randn(3, 8)
queries[1] = torch.linspace(90, 130, 8)
with torch.no_grad():
    print(Retriever().half()(queries.half()))
