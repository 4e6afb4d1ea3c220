"""The model of gpt.rs in eager PyTorch, with its fastest attention and fused AdamW. Arguments: BATCH LENGTH."""

import statistics
import sys
import time

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, LAYERS = 50_304, 768, 12, 12
WARM_UP_STEPS, TIMED_STEPS = 4, 15


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.output = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        heads = [project(normed).view(*x.shape[:2], HEADS, -1).transpose(1, 2) for project in self.projections]
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).reshape(x.shape))
        return x + self.feed_forward(x)


class Gpt(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(length, WIDTH)
        self.body = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.body(self.tokens(tokens) + self.positions.weight)
        return functional.linear(x.flatten(0, 1) / WIDTH, self.tokens.weight)


def main(batch: int, length: int) -> None:
    model = Gpt(length).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(50_000, (batch, length), device="cuda")

    def seconds() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(tokens), tokens.flatten())
        loss.backward()
        optimizer.step()
        assert loss.isfinite().item()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    first, *_ = [seconds() for _ in range(WARM_UP_STEPS)]
    print("warm", flush=True)
    input()
    step = statistics.median(seconds() for _ in range(TIMED_STEPS))
    print(f"{step * 1e3:.1f} | {torch.cuda.max_memory_reserved() / 2**30:.1f} | {first:.1f}", flush=True)


main(int(sys.argv[1]), int(sys.argv[2]))
