"""Compares our errors against f64 with those of PyTorch's FlashAttention-2, on the same inputs.

    accuracy.py FILE...

`./dev bench accuracy` writes the files and runs this. Each is named after its case, and holds q, k, v and the
incoming gradient in bf16. FILE.WHO holds the last rows of that side's output and of its three gradients.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

RESULTS = ["out", "dq", "dk", "dv"]
SIDES = ["ours", "ours-ampere"]
SCORES_AT_ONCE = 1 << 27


def read(file: Path, *shape: int) -> Tensor:
    return torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.bfloat16).cuda().view(4, *shape)


def exact(inputs: Tensor, rows: int) -> Tensor:
    """The last rows of the four results of causal attention, in f64."""
    q, k, v, incoming = inputs.double()
    heads, length, size = q.shape
    leaves = [tensor.clone().requires_grad_() for tensor in (q[:, -rows:], k, v)]
    positions, outputs = torch.arange(length, device="cuda"), []
    for chunk in torch.arange(-rows, 0, device="cuda").split(SCORES_AT_ONCE // (heads * length)):
        scores = leaves[0][:, chunk] @ leaves[1].mT / size**0.5
        out = scores.masked_fill(positions > positions[chunk, None], -torch.inf).softmax(-1) @ leaves[2]
        out.backward(incoming[:, chunk])
        outputs.append(out.detach())
    return torch.stack([torch.cat(outputs, 1), *(leaf.grad[:, -rows:] for leaf in leaves)])


def fa2(inputs: Tensor, rows: int) -> Tensor:
    leaves = [tensor[None].clone().requires_grad_() for tensor in inputs[:3]]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = scaled_dot_product_attention(*leaves, is_causal=True)
    return torch.cat([out.detach(), *torch.autograd.grad(out, leaves, inputs[3:])])[:, :, -rows:]


def errors(results: Tensor, truth: Tensor) -> Tensor:
    """For each result, the root mean square and the largest."""
    gaps = (results.double() - truth).flatten(1)
    return torch.stack([gaps.square().mean(1).sqrt(), gaps.abs().amax(1)], 1)


def main(files: list[Path]) -> None:
    print(f"\n| error over FA2's, rms / largest | who | {' | '.join(RESULTS)} |\n| --- | --- |{' ---: |' * 4}")
    for file in files:
        size, length = (int(part[1:]) for part in file.name.split("-")[:2])
        inputs = read(file, -1, length, size)
        sides = {who: read(Path(f"{file}.{who}"), inputs.shape[1], -1, size) for who in SIDES}
        rows = sides["ours"].shape[2]
        truth = exact(inputs, rows)
        yardstick = errors(fa2(inputs, rows), truth)
        for who, results in sides.items():
            cells = (f"{rms:.2f} / {largest:.2f}" for rms, largest in (errors(results, truth) / yardstick).tolist())
            print(f"| {file.name} | {who} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main([Path(argument) for argument in sys.argv[1:]])
