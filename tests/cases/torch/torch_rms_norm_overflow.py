# A square overflows float16, and the row becomes zeros.
import torch


class RMSNorm(torch.nn.Module):
    def forward(self, h):  # the upcast to float32 was forgotten
        return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)


x = torch.ones(2, 4)
x[0, 0] = 700.0  # an outlier activation, as real LLMs have
with torch.no_grad():
    print("float32", RMSNorm()(x)[0])
    print("float16", RMSNorm()(x.half())[0])
