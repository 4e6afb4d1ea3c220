"""Times PyTorch's attention kernels on shapes, as `scoreboard/shapes/measure.rs` times ours.

    shapes.py LINE...

Each line is one of `models.csv`. Prints CSV rows `case,pass,who,ms` for every peer that takes a shape.
"""

import itertools
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier, Lock

import torch
import torch._functorch.config
import torch._inductor.config
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

BATCHES, MOST_CALLS, BATCH_MS, REST_SECONDS, SHORT_MS = 5, 10, 8.0, 0.01, 0.5
WINDOW, BLOCK = 256, 128
# Unfused attention, and a mask as a tensor, are tried up to this many scores.
MOST_SCORES = 1 << 28
# A peer whose first calls are so much slower than another's is not timed further.
HOPELESS = 2.5
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}


@dataclass
class Shape:
    name: str
    kind: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    value_size: int
    dtype: torch.dtype
    rule: str

    @staticmethod
    def parse(line: str) -> "Shape":
        name, kind, *sizes, dtype, rule = line.split(",")
        batch, heads, key_heads, queries, keys, size, value_size = map(int, sizes)
        return Shape(name, kind, batch, heads, key_heads, queries, keys, size, value_size, DTYPES[dtype], rule)

    @property
    def is_trained(self) -> bool:
        return self.kind in ("train", "pack")

    def pack_lengths(self) -> list[int]:
        return [-(-self.queries * (2, 1, 3)[sequence % 3] // 2) for sequence in range(self.batch)]

    def peers(self) -> list[str]:
        if self.rule in ("natten", "blocks"):
            return ["flex"]
        if self.kind == "pack":
            return ["fa2"]
        is_small = self.batch * self.heads * self.queries * self.keys <= MOST_SCORES
        if self.size > 256:
            return ["efficient"] * (self.kind != "latent") + ["unfused"] * is_small
        has_tensor = self.rule in ("padding", "bias", "learned-bias")
        others = ["fa2"] * (not has_tensor) + ["flex"] * (self.rule == "learned-bias")
        return ["cudnn", *others, "efficient"] + ["unfused"] * is_small

    def inputs(self) -> list[Tensor]:
        """As `[batch, heads, length, size]`, or a pack. A cache is contiguous, and a batch as a projection leaves it."""
        made = []
        for length, heads, size in [
            (self.queries, self.heads, self.size),
            (self.keys, self.key_heads, self.size),
            (self.keys, self.key_heads, self.value_size),
        ]:
            if self.kind == "pack":
                made.append(torch.randn(sum(self.pack_lengths()), heads, size, dtype=self.dtype))
            elif self.kind in ("cache", "latent"):
                made.append(torch.randn(self.batch, heads, length, size, dtype=self.dtype))
            else:
                made.append(torch.randn(self.batch, length, heads, size, dtype=self.dtype).transpose(1, 2))
        if self.kind == "latent":
            made[2] = made[1][..., : self.value_size]
        return [tensor.requires_grad_(self.is_trained) for tensor in made]

    def first_key(self) -> int:
        """The keys before this one lie behind every query's window, so a peer need not be given them."""
        return max(self.keys - self.queries - WINDOW + 1, 0) if self.rule == "window" else 0

    def mask(self, has_causal_flag: bool) -> tuple[Tensor | None, bool]:
        """The rule as a tensor to add, or as the flag for a causal mask."""
        keys = self.keys - self.first_key()
        if self.rule in ("bias", "learned-bias"):
            bias = torch.randn(1, self.heads, self.queries, keys, dtype=self.dtype)
            return bias.requires_grad_(self.rule == "learned-bias"), False
        if self.rule == "padding":
            hidden = torch.arange(keys) >= keys - torch.arange(self.batch)[:, None, None, None] * 37 % -(-keys // 2)
        elif self.rule == "none" or self.queries == 1 or (self.rule == "causal" and 16 * self.queries <= keys):
            # Leaving such a causal mask out adds at most 3% of work, and is faster than any way to pass it.
            return None, False
        elif has_causal_flag and self.queries == keys and (self.rule == "causal" or keys <= WINDOW):
            return None, True
        else:
            assert self.queries * keys <= MOST_SCORES
            distance = torch.arange(keys - self.queries, keys)[:, None] - torch.arange(keys)
            hidden = (distance < 0) | (distance >= (WINDOW if self.rule == "window" else keys))
        return torch.zeros(hidden.shape, dtype=self.dtype).masked_fill(hidden, -torch.inf), False


def fa2(shape: Shape) -> Attend:
    """Its own entry point, which has packs, windows, and a causal mask that ends with the keys."""
    lengths = shape.pack_lengths() if shape.kind == "pack" else []
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32) if lengths else None
    longest = [max(lengths)] * 2 if lengths else [shape.queries, shape.keys]
    is_cut = shape.first_key() > 0 and shape.is_trained
    is_masked = shape.rule != "none" and (shape.queries > 1 or bool(lengths) or is_cut)
    window = {"window_size_left": WINDOW - 1, "window_size_right": 0} if is_masked and shape.rule == "window" else {}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # It has one head size.
        v = torch.nn.functional.pad(v, (0, shape.size - shape.value_size)) if shape.value_size < shape.size else v
        inputs = [q, k, v] if lengths else [tensor.transpose(1, 2) for tensor in (q, k, v)]
        out: Tensor = torch.ops.aten._flash_attention_forward(
            *inputs, offsets, offsets, *longest, 0.0, is_masked, False, **window
        )[0]
        return out[..., : shape.value_size] if shape.value_size < shape.size else out

    return attend


def flex(shape: Shape, bias: Tensor | None) -> Attend:
    compiled = torch.compile(flex_attention, dynamic=False)
    if bias is not None:
        return lambda q, k, v: compiled(q, k, v, score_mod=lambda score, b, h, i, j: score + bias[0, h, i, j])
    if shape.rule == "natten":

        def near(i: Tensor, j: Tensor) -> Tensor:
            return (j - i.clamp(6, 121)).abs() <= 6

        def keep(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return near(i // 128, j // 128) & near(i % 128, j % 128)

        blocks = create_block_mask(keep, None, None, shape.queries, shape.keys)
        return lambda q, k, v: compiled(q, k, v, block_mask=blocks)
    count = shape.queries // BLOCK
    i = torch.arange(shape.heads * count * count)
    kept = ((i % count * 7 + i // count * 3 + i // count**2) % 16 == 0).view(1, shape.heads, count, count).int()
    counts, order = kept.sum(-1, dtype=torch.int32), kept.argsort(dim=-1, descending=True, stable=True).int()
    none = torch.zeros_like(counts), torch.zeros_like(order)
    return lambda q, k, v: compiled(q, k, v, block_mask=BlockMask.from_kv_blocks(*none, counts, order))


def attend_with(shape: Shape, peer: str) -> tuple[Attend, list[Tensor]]:
    """The call, and the tensors beside q, k and v that it learns."""
    if peer == "fa2":
        return fa2(shape), []
    mask, is_causal = (None, False) if shape.rule in ("natten", "blocks") else shape.mask(peer != "unfused")
    learned, group = [mask] if mask is not None and mask.requires_grad else [], shape.heads // shape.key_heads
    if peer == "flex":
        return flex(shape, mask), learned

    def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        folded = (shape.batch, shape.key_heads, group * shape.queries, -1)
        scores = ((q * shape.size**-0.5).reshape(folded) @ k.transpose(2, 3)).view(*q.shape[:3], -1)
        return ((scores if mask is None else scores + mask).softmax(-1).view(folded) @ v).view(*q.shape[:3], -1)

    def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if peer == "efficient" and group > 1:
            k, v = (tensor.repeat_interleave(group, 1) for tensor in (k, v))
        return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1])

    return unfused if peer == "unfused" else fused, learned


def from_key(attend: Attend, first: int) -> Attend:
    """Leaves out the keys before `first`. Their gradients are still written, as zeros."""
    return lambda q, k, v: attend(q, k[:, :, first:], v[:, :, first:])


def batch_ms(call: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / calls


def eager_ms(call: Callable[[], object]) -> float:
    _, second = batch_ms(call, 1), batch_ms(call, 1)
    time.sleep(REST_SECONDS)
    return statistics.median(batch_ms(call, max(2, min(MOST_CALLS, int(BATCH_MS / second)))) for _ in range(BATCHES))


def graph_ms(call: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        kept = [call() for _ in range(MOST_CALLS)]
    finally:
        graph.capture_end()
    return eager_ms(graph.replay) / len(kept)


def measure(shape: Shape, peer: str, best: dict[str, float] | None) -> Iterator[tuple[str, float]]:
    """Without `best`, the shortest first calls of other peers, it only compiles."""
    attend, learned = attend_with(shape, peer)
    q, k, v = shape.inputs()
    if shape.first_key() > 0 and not (peer == "fa2" and shape.is_trained):
        attend = from_key(attend, shape.first_key())
    out = attend(q, k, v)
    incoming, leaves = torch.randn_like(out), [q, k, v, *learned]
    passes: dict[str, Callable[[], object]] = {"fwd": lambda: attend(q, k, v)}
    if shape.is_trained:
        passes["bwd"] = lambda: torch.autograd.grad(out, leaves, incoming, retain_graph=True)
    first = {name: min(batch_ms(call, 1), batch_ms(call, 1)) for name, call in passes.items()}
    if best is None or all(ms > max(HOPELESS * best.get(name, ms), SHORT_MS) for name, ms in first.items()):
        return
    best.update({name: min(ms, best.get(name, ms)) for name, ms in first.items()})
    times = {name: eager_ms(call) for name, call in passes.items()}
    yield from times.items()
    if times["fwd"] < SHORT_MS and peer != "flex":
        forward = graph_ms(passes["fwd"])
        yield "fwd-graph", forward
        if shape.is_trained:
            yield "bwd-graph", graph_ms(lambda: torch.autograd.grad(attend(q, k, v), leaves, incoming)) - forward


def run(shapes: list[Shape], is_timed: bool) -> None:
    for shape in shapes:
        best: dict[str, float] | None = {} if is_timed else None
        for peer in shape.peers():
            backend: AbstractContextManager[object] = sdpa_kernel(BACKENDS[peer]) if peer in BACKENDS else nullcontext()
            try:
                with backend:
                    for name, ms in measure(shape, peer, best):
                        print(f"{shape.name},{name},{peer},{ms:.5f}", flush=True)
            except (RuntimeError, AssertionError) as error:
                if is_timed and not any(text in str(error) for text in ("No available kernel", "only support fp16")):
                    print(f"{peer} refuses {shape.name}: {str(error)[:100]!r}", file=sys.stderr)
        if is_timed and shape.kind == "latent":
            print(f"copy-1gib,fwd,torch,{eager_ms(torch.empty(1 << 28).clone):.5f}", flush=True)
        torch.cuda.empty_cache()


def work(shapes: list[Shape], all_compiled: Barrier, card: Lock) -> None:
    """Runs in a process of its own: the processes compile side by side, and then take the card in turn."""
    warnings.simplefilter("ignore")
    torch.set_default_device("cuda")
    # Unfused products then round as ours do.
    torch.backends.cuda.matmul.allow_tf32 = True
    # A backward pass that may reuse its saved buffers cannot be run twice.
    torch._functorch.config.donated_buffer = False
    # Every core has a process already.
    torch._inductor.config.compile_threads = 1
    # A graph cannot be recorded on the default stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        try:
            run(shapes, False)
        finally:
            all_compiled.wait()
        with card:
            run(shapes, True)


def main(lines: list[str]) -> int:
    # FlexAttention compiles longest, so each process starts with at most a few of those.
    shapes = sorted(map(Shape.parse, lines), key=lambda shape: "flex" not in shape.peers())
    count, context = min(len(os.sched_getaffinity(0)), len(shapes)), multiprocessing.get_context("fork")
    all_compiled, card = context.Barrier(count), context.Lock()
    workers = [context.Process(target=work, args=(shapes[first::count], all_compiled, card)) for first in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return int(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
