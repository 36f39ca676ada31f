"""Runs tests that make CPU tensors on a GPU."""

import torch
from torch.utils._pytree import tree_map_only

GPU_TARGETS = ("rocm", "cuda", "cuda:sm_90", "cuda:sm_90a")
PRESENT = ["rocm" if torch.version.hip else "cuda"] if torch.cuda.is_available() else []
HAS_HOPPER = PRESENT == ["cuda"] and torch.cuda.get_device_capability() == (9, 0)


class _Moved(torch.autograd.Function):
    """The same view of a storage's copy."""

    @staticmethod
    def forward(ctx, tensor, storage):
        view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    @staticmethod
    def backward(ctx, grad):
        return grad.cpu(), None


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def on_the_gpu(function):
    """Whole storages are copied there and back, so views and overlaps stay. Gradients flow back too."""

    def moved_call(*args, **kwargs):
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in args):  # a call within a moved one
            return function(*args, **kwargs)
        storages = {}

        def there(value):
            if not isinstance(value, torch.Tensor) or not value.is_cpu or value.layout != torch.strided:
                return value
            host = value.untyped_storage()
            key = host.data_ptr() or id(host)  # storages of no bytes all have the address 0
            if key not in storages:
                storages[key] = host, host.cuda()
            return _Moved.apply(value, storages[key][1])

        result = function(*map(there, args), **{name: there(value) for name, value in kwargs.items()})
        for host, copy in storages.values():
            if not torch.equal(_bytes(host), back := _bytes(copy).cpu()):  # an input may be read-only
                _bytes(host).copy_(back)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    return moved_call
