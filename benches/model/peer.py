"""The models of gpt.rs and llama.rs in eager PyTorch, with its fastest attention and fused AdamW. Argument: CASE."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[], object]

VOCABULARY, WIDTH, HEADS, LAYERS, TOKENS = 50_304, 768, 12, 12, 8192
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


def gpt2(length: int) -> Step:
    model = Gpt(length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(50_000, (TOKENS // length, length))

    def step() -> None:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(tokens), tokens.flatten())
        loss.backward()
        optimizer.step()
        assert loss.isfinite().item()

    return step


class LlamaAttention(nn.Module):
    """With 32 query heads and 8 key heads. Its tables of sines and cosines are made beforehand, for `positions`."""

    def __init__(self, width: int, positions: range) -> None:
        super().__init__()
        self.size = width // 32
        self.projections = nn.ModuleList(nn.Linear(width, heads * self.size, bias=False) for heads in (32, 8, 8))
        self.output = nn.Linear(width, width, bias=False)
        frequencies = 1e4 ** -torch.arange(0, 1, 2 / self.size, dtype=torch.float32)
        angles = torch.outer(torch.tensor(positions), frequencies).repeat(1, 2)
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def turn(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return heads * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor, cache: Tensor | None = None) -> Tensor:
        q, k, v = (project(x).view(*x.shape[:2], -1, self.size).transpose(1, 2) for project in self.projections)
        q, k = self.turn(q), self.turn(k)
        if cache is not None:
            cache[0, :, :, -1:], cache[1, :, :, -1:] = k, v
            k, v = cache
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=cache is None, enable_gqa=True)
        return self.output(attended.transpose(1, 2).flatten(2))


def layer(length: int) -> Step:
    module, x = LlamaAttention(4096, range(length)), torch.randn(2, length, 4096, requires_grad=True)
    return lambda: torch.autograd.grad(module(x).sum(), [x, *module.parameters()])


class LlamaBlock(nn.Module):
    def __init__(self, batch: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(2048) for _ in range(2))
        self.attention, self.cache = LlamaAttention(2048, range(1023, 1024)), torch.randn(2, batch, 8, 1024, 64)
        self.gate, self.up = (nn.Linear(2048, 8192, bias=False) for _ in range(2))
        self.down = nn.Linear(8192, 2048, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norms[0](x), self.cache)
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


@torch.no_grad()
def decode(batch: int) -> Step:
    body = nn.Sequential(*(LlamaBlock(batch) for _ in range(16)), nn.RMSNorm(2048))
    embedding, tokens = torch.randn(128_256, 2048) * 0.02, torch.zeros(batch, 1, dtype=torch.long)

    def step() -> Tensor:
        return functional.linear(body(embedding[tokens]), embedding).argmax(-1)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # The graph does not keep the weights alive.
    return lambda: (step, graph.replay())


def main(case: str) -> None:
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    (model, size, _), begin = case.split("-"), time.perf_counter()
    step = {"gpt2": gpt2, "layer": layer, "decode": decode}[model](int(size))

    def seconds(start: float) -> float:
        step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    first, *_ = [seconds(begin) for _ in range(WARM_UP_STEPS)]
    print("warm", flush=True)
    input()
    median = statistics.median(seconds(time.perf_counter()) for _ in range(TIMED_STEPS))
    print(f"{median * 1e3:.2f} | {torch.cuda.max_memory_reserved() / 2**30:.1f} | {first:.1f}", flush=True)


main(sys.argv[1])
