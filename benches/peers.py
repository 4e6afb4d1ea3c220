"""Times PyTorch's attention kernels on the scoreboard's cases, by the scoreboard's method.

    peers.py dense|options|flex|packed|decode CASE...

Prints CSV rows `suite,case,pass,who,ms`. `./dev bench` runs this and adds the ratios.
"""

import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.synchronize import Barrier, Lock

import torch
import torch._functorch.config
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Keep = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Rewrite = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
Shape = tuple[int, int, int, int]

WARM_UP_CALLS, REST_SECONDS, BATCHES, CALLS = 3, 0.3, 5, 10
DECODE_CALLS = 50
LARGEST_RELATIVE_ERROR = 1e-2
HEADS, KEY_HEADS, HEAD_SIZE = 32, 8, 128
FLEX_SHAPE: Shape = (2, 16, 8192, 128)
DOCUMENTS = [300, 1748, 700, 2372, 72, 1000, 2000]
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
}


def median_ms(call: Callable[[], object], calls_per_batch: int = CALLS) -> float:
    def batch(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / calls

    batch(WARM_UP_CALLS)
    time.sleep(REST_SECONDS)
    return statistics.median(batch(calls_per_batch) for _ in range(BATCHES))


def unfused(inputs: list[Tensor], keep: Keep | None, rewrite: Rewrite | None) -> Tensor:
    """Attention in f32 for the first head."""
    q, k, v = (tensor[0, 0].float() for tensor in inputs)
    rows = torch.arange(len(q), device="cuda")
    zero = rows[0]
    scores = q @ k.T / q.shape[-1] ** 0.5
    if rewrite:
        scores = rewrite(scores, zero, zero, rows[:, None], rows[None, :])
    if keep:
        scores = scores.masked_fill(~keep(zero, zero, rows[:, None], rows[None, :]), -torch.inf)
    return scores.softmax(-1) @ v


def assert_close(got: Tensor, wanted: Tensor) -> None:
    error = ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()
    assert error < LARGEST_RELATIVE_ERROR, f"a peer is off by {error}"


class Side:
    """One peer on one case."""

    def __init__(self, shapes: Sequence[Sequence[int]], attend: Attend, dtype: torch.dtype = torch.bfloat16) -> None:
        self.attend = attend
        self.inputs = [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes]
        self.out = attend(*self.inputs)
        self.gradient = torch.randn_like(self.out)

    def check(self, keep: Keep | None, rewrite: Rewrite | None) -> None:
        expected = unfused(self.inputs, keep, rewrite)
        gradients = torch.autograd.grad(expected, self.inputs, self.gradient[0, 0].float())
        for got, wanted in zip([self.out, *self.backward()], [expected, *(each[0, 0] for each in gradients)]):
            assert_close(got[0, 0], wanted)
        del expected, gradients
        torch.cuda.empty_cache()

    def backward(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.out, self.inputs, self.gradient, retain_graph=True)

    def report(self, suite: str, case: str, who: str) -> None:
        print(f"{suite},{case},fwd,{who},{median_ms(lambda: self.attend(*self.inputs)):.4f}", flush=True)
        print(f"{suite},{case},bwd,{who},{median_ms(self.backward):.4f}", flush=True)


def causal(_batch: Tensor, _head: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return q >= kv


def dense(suite: str, case: str) -> None:
    size_text, length_text, kind, *options = case.split("-")
    size, length, is_causal = int(size_text[1:]), int(length_text[1:]), kind == "causal"
    dropout = 0.1 if "dropout" in options else 0.0
    peers = ["efficient"] if "f32" in options else ["fa2"] if dropout else ["cudnn", "fa2"]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=is_causal, dropout_p=dropout)

    for who in peers:
        with sdpa_kernel(BACKENDS[who]):
            shape = (16384 // length, 2048 // size, length, size)
            side = Side([shape] * 3, attend, torch.float32 if "f32" in options else torch.bfloat16)
            # PyTorch does not show which weights it dropped.
            if not dropout:
                side.check(causal if is_causal else None, None)
            side.report(suite, case, who)


def packed(case: str) -> None:
    lengths = DOCUMENTS * 2 if case == "mixed" else [12288] + [64] * 64
    starts = [0, *itertools.accumulate(lengths)]
    offsets, longest = torch.tensor(starts, device="cuda", dtype=torch.int32), max(lengths)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(q, k, v, offsets, offsets, longest, longest, 0.0, True, False)[0]

    side = Side([(starts[-1], heads, HEAD_SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS)], attend)
    second = slice(starts[1], starts[2])
    expected = unfused([tensor[second].transpose(0, 1)[None] for tensor in side.inputs], causal, None)
    assert_close(side.out[second, 0], expected)
    (to_q,) = torch.autograd.grad(expected, side.inputs[0], side.gradient[second, 0].float())
    assert_close(side.backward()[0][second, 0], to_q[second, 0])
    side.report("packed", case, "fa2")


def decode(case: str) -> None:
    batch, length = map(int, case[1:].split("-kv"))
    shapes = [(batch, HEADS, 1, HEAD_SIZE), *[(batch, KEY_HEADS, length, HEAD_SIZE)] * 2]
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]

    def attend() -> Tensor:
        return scaled_dot_product_attention(*inputs, enable_gqa=True)

    for who in ["cudnn", "fa2"]:
        with sdpa_kernel(BACKENDS[who]):
            assert_close(attend()[0, 0], unfused(inputs, None, None))
            print(f"decode,{case},fwd,{who},{median_ms(attend, DECODE_CALLS):.4f}", flush=True)


def flex_rules(case: str) -> tuple[Keep | None, Rewrite | None]:
    heads = FLEX_SHAPE[1]
    ids = torch.repeat_interleave(torch.tensor(DOCUMENTS, device="cuda")).int()
    slopes = torch.exp2(-8.0 * torch.arange(1, heads + 1, device="cuda") / heads)
    rules: dict[str, tuple[Keep | None, Rewrite | None]] = {
        "full": (None, None),
        "causal": (causal, None),
        "window1024": (lambda b, h, q, kv: (q >= kv) & (q - kv < 1024), None),
        "documents": (lambda b, h, q, kv: (q >= kv) & (ids[q] == ids[kv]), None),
        "prefix2048": (lambda b, h, q, kv: (q >= kv) | (kv < 2048), None),
        "alibi": (causal, lambda score, b, h, q, kv: score - slopes[h] * (q - kv).abs()),
        "softcap": (causal, lambda score, b, h, q, kv: 50.0 * torch.tanh(score / 50.0)),
    }
    return rules[case]


def flex(case: str, all_compiled: Barrier, card: Lock) -> None:
    """Runs in a process of its own: the cases compile side by side, and then take the card in turn."""
    try:
        # A backward pass that may reuse its saved buffers cannot be run twice.
        torch._functorch.config.donated_buffer = False
        keep, rewrite = flex_rules(case)
        length = FLEX_SHAPE[2]
        blocks = create_block_mask(keep, None, None, length, length, device="cuda") if keep else None
        compiled = torch.compile(flex_attention, dynamic=False)
        side = Side([FLEX_SHAPE] * 3, lambda q, k, v: compiled(q, k, v, score_mod=rewrite, block_mask=blocks))
        side.check(keep, rewrite)
    except BaseException:
        all_compiled.abort()
        raise
    all_compiled.wait()
    with card:
        side.report("flex", case, "flex")


def main(suite: str, cases: list[str]) -> int:
    print(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}", file=sys.stderr)
    if suite != "flex":
        for case in cases:
            if suite == "packed":
                packed(case)
            elif suite == "decode":
                decode(case)
            else:
                dense(suite, case)
        return 0
    context = multiprocessing.get_context("spawn")
    all_compiled, card = context.Barrier(len(cases)), context.Lock()
    workers = [context.Process(target=flex, args=(case, all_compiled, card)) for case in cases]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return int(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("dense", "options", "flex", "packed", "decode"):
        sys.exit(__doc__)
    sys.exit(main(sys.argv[1], sys.argv[2:]))
