"""The same model in PyTorch: compiled blocks, FlexAttention, grouped matmuls, bfloat16 autocast and fused AdamW."""

import json
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.accelerator.shapes import SEPARATOR, WARMUP, Shape, batches

shape = Shape(**json.loads(sys.argv[1]))
device, head = "cuda" if torch.cuda.is_available() else "cpu", shape.hidden // shape.heads
if device == "cpu" and not shape.is_small:
    sys.exit("PyTorch sees no GPU; install a CUDA build of it.")
torch.manual_seed(0)


def weight(*sizes: int) -> Tensor:
    return nn.Parameter(0.02 * torch.randn(sizes, device=device))


def swiglu(wide: Tensor) -> Tensor:
    gate, up = wide.chunk(2, dim=-1)
    return functional.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = weight(shape.hidden, shape.experts)
        self.wide = weight(shape.experts, shape.hidden, 2 * shape.expert_mlp)
        self.down = weight(shape.experts, shape.expert_mlp, shape.hidden)

    def forward(self, x: Tensor) -> Tensor:
        logits, chosen = (x @ self.router).float().topk(shape.top)
        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(shape.experts, device=device), right=True, out_int32=True)
        hidden = swiglu(functional.grouped_mm(x.bfloat16()[order // shape.top], self.wide.bfloat16(), offs=ends))
        rows = functional.grouped_mm(hidden, self.down.bfloat16(), offs=ends)
        return (rows[order.argsort()].view(len(x), shape.top, -1) * logits.softmax(-1)[..., None]).sum(1).bfloat16()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.ones(2, shape.hidden, device=device))
        self.qkv = weight(shape.hidden, (shape.heads + 2 * shape.kv_heads) * head)
        self.out = weight(shape.hidden, shape.hidden)
        self.wide, self.down = weight(shape.hidden, 2 * shape.mlp), weight(shape.mlp, shape.hidden)
        self.experts = Experts() if shape.experts else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Any) -> Tensor:
        heads = (normed(x, self.gains[0]) @ self.qkv).unflatten(-1, (-1, head)).transpose(1, 2)
        query, key, value = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        if device == "cuda":
            mixed = flex_attention(query, key, value, block_mask=mask, enable_gqa=True)
        else:  # FlexAttention has no backward pass on a CPU.
            mixed = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        x = x + mixed.transpose(1, 2).flatten(2) @ self.out
        inner = normed(x, self.gains[1])
        x = x + swiglu(inner @ self.wide) @ self.down
        return x + self.experts(inner.flatten(0, 1)).view_as(x) if self.experts else x


def normed(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), gain.shape, gain, 1e-5).bfloat16()


def cross_entropy(x: Tensor, gain: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy((normed(x, gain) @ table).flatten(0, 1).float(), targets.flatten())


def rotation_and_mask(tokens: Tensor) -> tuple[Tensor, Tensor, Any]:
    index = torch.arange(shape.seq, device=device)
    starts = torch.where(tokens.roll(1, dims=1) == SEPARATOR, index, 0).cummax(dim=1).values
    angles = (index - starts)[:, None, :, None] * 1e4 ** (-torch.arange(0, head, 2, device=device) / head)

    def is_visible(row: Tensor, _: object, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= starts[row, query])

    if device == "cuda":
        return (
            angles.cos(),
            angles.sin(),
            create_block_mask(is_visible, shape.batch, None, shape.seq, shape.seq, device),
        )
    rows = torch.arange(shape.batch)[:, None, None, None]
    return angles.cos(), angles.sin(), is_visible(rows, None, index[:, None], index)


blocks = nn.ModuleList(Block() for _ in range(shape.layers))
embedding, output = weight(shape.vocab, shape.hidden), weight(shape.hidden, shape.vocab)
final_gain = nn.Parameter(torch.ones(shape.hidden, device=device))
parameters = [*blocks.parameters(), embedding, output, final_gain]
optimizer = torch.optim.AdamW(parameters, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
for block in blocks:
    block.compile(dynamic=False)  # The blocks are alike, so they share one compilation.
compiled_loss, seconds, losses = torch.compile(cross_entropy, dynamic=False), [], []
for rows in batches(shape):
    began = time.perf_counter()
    tokens = torch.tensor(rows, device=device)
    x, context = functional.embedding(tokens[:, :-1], embedding).bfloat16(), rotation_and_mask(tokens[:, :-1])
    with torch.autocast(device, torch.bfloat16):
        for block in blocks:
            x = block(x, *context)
        loss = compiled_loss(x, final_gain, output, tokens[:, 1:])
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())  # This waits for all work on the device.
    seconds.append(time.perf_counter() - began)
print(json.dumps({"seconds": seconds[WARMUP:], "losses": losses}))
