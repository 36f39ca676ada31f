"""Every private name of PyTorch's that Wave uses. A new release of PyTorch may change any of them.

Most are plain aliases: a call costs no more through one, and Dynamo still recognises the function.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, overrides
from torch.autograd import forward_ad, profiler
from torch.jit._builtins import _register_builtin
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

_torch: Any = torch
_C: Any = torch._C
_PRE_DISPATCH = _C.DispatchKey.PreDispatch

# Tensors

make_wrapper_subclass: Callable[..., Any] = _torch.Tensor._make_wrapper_subclass
"""A tensor of a subclass, with sizes and strides but no memory."""
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
COPY_OP, ITEM_OP = _torch.ops.aten._to_copy, _torch.ops.aten._local_scalar_dense
NEGATED_VIEW_OP, UNTRACKED_VIEW_OP = _torch.ops.aten._neg_view, _torch.ops.aten._unsafe_view
"""A view that negates lazily, and the one that follows the copy in a `.reshape`."""
has_storage: Callable[[Tensor], bool] = _C._has_storage
storage_id: Callable[[Tensor], int] = _C._storage_id
version_counter: Callable[[Tensor], int] = attrgetter("_version")
is_view: Callable[[Tensor], bool] = Tensor._is_view
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
add_batch_dim, remove_batch_dim = _torch._add_batch_dim, _torch._remove_batch_dim


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def local_shard(tensor: Tensor) -> Tensor:
    """This process's part of a DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


# What the code that torch.compile generates calls. Each is None in a release that lacks it.

TensorGuards: Any = getattr(_C._dynamo.guards, "TensorGuards", None)
empty_on_cpu: Any = getattr(_C._dynamo.guards, "_empty_strided_cpu", None)
empty_on_current_gpu: Any = getattr(_C._dynamo.guards, "_empty_strided_cuda", None)

# GPUs. Each is None in a build for the CPU.

current_gpu: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
is_gpu_in_use: Any = getattr(_C, "_cuda_hasPrimaryContext", None)

# Autograd

any_requires_grad: Callable[..., bool] = _C._any_requires_grad
is_under_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
forward_ad_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
"""The depth of nested `dual_level` blocks, which is -1 outside them."""


def has_saved_tensor_hooks() -> bool:
    """A checkpoint's hooks replace each saved tensor by one that PyTorch saves when it repeats the call."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_unwritable_view(tensor: Tensor) -> bool:
    """Whether autograd forbids writes to `tensor` because of how that view was made, as by `unbind`."""
    return is_view(tensor) and _C._autograd._get_creation_meta(tensor) != _C._autograd.CreationMeta.DEFAULT


# The dispatcher

DispatchKey, DispatchKeySet = _C.DispatchKey, _C.DispatchKeySet
has_kernel_for: Callable[[str, str], bool] = _C._dispatch_has_kernel_for_dispatch_key


def redispatch_below_autograd(op: Any, keys: Any, *arguments: Any) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *arguments)


def is_recording() -> bool:
    """Whether PyTorch is building a graph, or something such as `FlopCounterMode` watches its ops."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


# Modes of `__torch_function__` and `__torch_dispatch__`

DeviceMode = DeviceContext
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_mode_at: Callable[[int], object] = _C._get_function_stack_at
innermost_function_mode: Callable[[], object] = overrides._get_current_function_mode
without_innermost_function_mode: Any = overrides._pop_mode_temporarily
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
push_function_mode: Callable[[object], None] = _C._push_on_torch_function_stack
without_torch_function: Any = _C.DisableTorchFunction


@contextmanager
def allowing_a_new_function_mode() -> Iterator[None]:
    """Turns `__torch_function__` on if it is off. The modes that were entered before stay off."""
    with ExitStack() as stack:
        if _C._is_torch_function_all_disabled():
            for _ in range(function_mode_count()):
                stack.enter_context(without_innermost_function_mode())
            stack.enter_context(_C._EnableTorchFunction())
        yield


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Keeps Wave's own use of PyTorch, and a traced function's, from being faked or recorded."""
    with _disable_current_modes(), without_torch_function():
        yield


def fake_mode() -> Any:
    """The active `FakeTensorMode`, or None."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE)


def without_functionalization(tensor: Tensor) -> Tensor:
    """The tensor that stands for a functionalized one in the graph."""
    from torch._subclasses.functional_tensor import FunctionalTensor

    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


# Settings

is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
is_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
fp32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter
allows_fp16_accumulation: Callable[[], bool] = _C._get_cublas_allow_fp16_accumulation
is_profiling: Callable[[], bool] = partial(getattr, profiler, "_is_profiler_enabled")
profiled_range: Any = _C._profiler._RecordFunctionFast


def has_every_attention_backend() -> bool:
    return bool(
        _C._get_math_sdp_enabled()
        and _C._get_flash_sdp_enabled()
        and _C._get_mem_efficient_sdp_enabled()
        and _C._get_cudnn_sdp_enabled()
        and _C._get_overrideable_sdp_enabled()
    )


# Ops, and how PyTorch chooses their kernels

attention_backend, attention_backend_op = _torch._fused_sdp_choice, torch.ops.aten._fused_sdp_choice.default
conv_backend, conv_memory_format = _C._select_conv_backend, _C._conv_determine_backend_memory_format
softmax_backward, log_softmax_backward = _torch._softmax_backward_data, _torch._log_softmax_backward_data
untracked_view = torch.ops.aten._unsafe_view.default
"""A view that autograd takes for a tensor of its own."""
assume = _torch._check
"""Makes a condition on symbolic sizes a fact of the graph, which checks it when it runs."""
register_torchscript_builtin: Any = _register_builtin
EXTENSION_FILE: str = _C.__file__


def is_native_op(function: Any) -> bool:
    """Whether a builtin function is one of PyTorch's tensor ops, such as `torch.add` or `F.gelu`."""
    in_submodule = function.__module__ in {f"torch._C._{x}" for x in ("fft", "linalg", "nn", "special")}
    return in_submodule or getattr(_C._VariableFunctions, function.__name__, None) is function


# `nn.Module`

MODULE_MEMBER_TABLES = ("_buffers", "_parameters", "_modules")
"""The attributes of a module that hold the dictionaries in which its `__getattr__` looks."""


def global_forward_hooks() -> tuple[object, ...]:
    return torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks


# Dynamo


def import_dynamo() -> SimpleNamespace:
    """Dynamo's classes and functions, by their own names. The import takes seconds."""
    from torch._dynamo import comptime, exc, guards, source, variables

    return SimpleNamespace(
        comptime=comptime.comptime,
        RestartAnalysis=exc.RestartAnalysis,
        GuardBuilder=guards.GuardBuilder,
        install_guard=guards.install_guard,
        AttrSource=source.AttrSource,
        CallFunctionNoArgsSource=source.CallFunctionNoArgsSource,
        GlobalStateSource=source.GlobalStateSource,
        ConstantVariable=variables.ConstantVariable,
        NewGlobalVariable=variables.misc.NewGlobalVariable,
        TupleVariable=variables.TupleVariable,
        UserDefinedObjectVariable=variables.UserDefinedObjectVariable,
        VariableBuilder=variables.builder.VariableBuilder,
    )


def add_inductor_pass(run: Callable[[torch.fx.Graph], None]) -> None:
    """It gets each forward and backward graph, functionalized and decomposed, after Inductor's patterns."""
    from torch._inductor.fx_passes.post_grad import pass_patterns

    passes: list[Any] = pass_patterns
    passes.append(SimpleNamespace(apply=run))


def dynamo_variable(context: Any, name: str) -> Any:
    """Dynamo's `VariableTracker` for a local of the function that called `comptime`."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()


def dynamo_tracer(context: Any) -> Any:
    """Dynamo's `InstructionTranslator` for the function that called `comptime`."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
