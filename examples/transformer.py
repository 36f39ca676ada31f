"""A small transformer learns to continue sequences, once on Wave's kernels and once on PyTorch's."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from wave_dsl import kernels


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


PYTORCH = SimpleNamespace(
    linear=F.linear,
    rms_norm=F.rms_norm,
    rope=rope,
    scaled_dot_product_attention=F.scaled_dot_product_attention,
    swiglu=lambda gate, up: F.silu(gate) * up,
    cross_entropy=F.cross_entropy,
)


def matrix(rows, columns):
    return nn.Parameter(torch.randn(rows, columns) * 0.02)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ParameterList(torch.ones(width) for _ in range(2))
        self.query, self.key, self.value, self.out = (matrix(width, width) for _ in range(4))
        self.gate, self.up, self.down = (
            matrix(3 * width, width),
            matrix(3 * width, width),
            matrix(width, 3 * width),
        )

    def forward(self, ops, x, cos, sin):
        y = ops.rms_norm(x, x.shape[-1:], self.norms[0])
        q, k, v = (
            ops.linear(y, weight).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for weight in (self.query, self.key, self.value)
        )
        y = ops.scaled_dot_product_attention(ops.rope(q, cos, sin), ops.rope(k, cos, sin), v, is_causal=True)
        x = x + ops.linear(y.transpose(1, 2).flatten(2), self.out)
        y = ops.rms_norm(x, x.shape[-1:], self.norms[1])
        return x + ops.linear(ops.swiglu(ops.linear(y, self.gate), ops.linear(y, self.up)), self.down)


class Transformer(nn.Module):
    """`ops` is `wave_dsl.kernels` or `PYTORCH`. A call gives the loss of predicting each next token."""

    def __init__(self, ops, vocabulary=512, width=256, heads=4, layers=4):
        super().__init__()
        torch.manual_seed(0)
        self.ops, self.embedding, self.head = ops, matrix(vocabulary, width), matrix(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.frequencies = nn.Buffer(1e4 ** -torch.arange(0, 1, 2 * heads / width))

    def forward(self, tokens):
        angles = torch.arange(tokens.shape[1] - 1)[:, None] * self.frequencies
        x, cos, sin = F.embedding(tokens[:, :-1], self.embedding), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(self.ops, x, cos, sin)
        logits = self.ops.linear(self.ops.rms_norm(x, x.shape[-1:]), self.head)
        return self.ops.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def trainer(model, batch=8, length=256):
    """A function that takes one step and gives its loss. Each sequence counts upwards by its own stride."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    random, vocabulary = torch.Generator().manual_seed(0), len(model.head)

    def step():
        start, stride = (torch.randint(n, (batch, 1), generator=random) for n in (vocabulary, 4))
        loss = model((start + (stride + 1) * torch.arange(length + 1)) % vocabulary)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


if __name__ == "__main__":
    ours, theirs = trainer(Transformer(kernels)), trainer(Transformer(PYTORCH))
    for step in range(1, 51):
        losses = ours(), theirs()
        assert abs(losses[0] - losses[1]) < 1e-3 * losses[1]
        if step == 1 or step % 10 == 0:
            print(f"step {step:2}   loss on Wave {losses[0]:.5f}   on PyTorch {losses[1]:.5f}")
