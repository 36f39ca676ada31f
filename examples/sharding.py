"""A tensor-parallel MLP and head-sharded attention. Run it with `torchrun --nproc-per-node 2`."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from wave_dsl import kernels


def mlp(x, gate, up, down):
    return kernels.linear(kernels.swiglu(kernels.linear(x, gate), kernels.linear(x, up)), down)


def attention(query, key, value):
    return kernels.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def compare(mesh, function, *arguments):
    """Each argument is a shape and its placement. Results and gradients must be those of one process."""
    whole = [(torch.randn(shape) / shape[-1] ** 0.5).requires_grad_() for shape, _ in arguments]
    parts = [distribute_tensor(x, mesh, [placement]) for x, (_, placement) in zip(whole, arguments)]
    got, want = function(*parts), function(*whole)
    torch.testing.assert_close(got.full_tensor(), want)
    got.square().sum().backward()
    want.square().sum().backward()
    for part, x in zip(parts, whole):
        assert isinstance(part.grad, DTensor)
        torch.testing.assert_close(part.grad.full_tensor(), x.grad)
    if dist.get_rank() == 0:
        print(f"{function.__name__}: the same as in one process, with the result as {got.placements[0]!r}")


def main(mesh):
    torch.manual_seed(0)
    # Each process holds half of each layer's output features. DTensor gathers the inputs between layers.
    hidden = ((96, 32), Shard(0))
    compare(mesh, mlp, ((20, 32), Replicate()), hidden, hidden, ((32, 96), Shard(0)))
    keys = ((2, 2, 40, 16), Shard(1))
    compare(mesh, attention, ((2, 4, 40, 16), Shard(1)), keys, keys)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(init_device_mesh("cpu", (dist.get_world_size(),)))
    dist.destroy_process_group()
