"""Each private name of PyTorch's still does what Wave takes it to do, and only one module uses any."""

import ast
import ctypes
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from wave_dsl import torch_internals as internals

SOURCE = Path(internals.__file__)
X = torch.arange(6.0).view(2, 3).clone()


def test_every_name_has_a_test():
    tree = ast.parse(SOURCE.read_text())
    names = {x.name for x in tree.body if isinstance(x, ast.FunctionDef)}
    assigned = (
        x for line in tree.body if isinstance(line, ast.Assign | ast.AnnAssign) for x in ast.walk(line)
    )
    names |= {x.id for x in assigned if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    tested = set(re.findall(r"internals\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names if name[0] != "_"} <= tested


def private_uses(source, ours):
    """The underscore names that `source` imports from other packages, or reads though Wave defines none."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            yield from (path for path in paths if re.search(r"\._(?!_)", path))
        elif isinstance(node, ast.Attribute) and re.match(r"_(?!_)", node.attr):
            if node.attr not in ours or ast.unparse(node).startswith("torch."):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and re.match(r"_(?!_)", name) and name not in ours:
                yield name


def members_defined(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ClassDef):
            yield from (x.name for x in node.body if isinstance(x, ast.FunctionDef))
            yield from (ast.unparse(x.target) for x in node.body if isinstance(x, ast.AnnAssign))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def test_no_other_module_uses_a_private_name():
    sources = {file: file.read_text() for file in SOURCE.parent.rglob("*.py") if file != SOURCE}
    not_pytorchs = {
        "_replace",
        "_asdict",
        "_fields",
        "_getframe",
        "iree._runtime.libs._runtime",
    }  # Python's, and IREE's
    ours = not_pytorchs.union(*map(members_defined, sources.values()))
    found = [(file.name, name) for file, text in sources.items() for name in private_uses(text, ours)]
    assert [x for x in found if x[1] not in not_pytorchs] == []


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.f()",
        "x._version",
        "from torch._dynamo import a",
        "from torch import _C",
        "getattr(x, '_base')",
    ],
)
def test_a_private_name_would_be_found(line):
    assert list(private_uses(line, set()))


def test_importing_wave_leaves_dynamo_alone(tmp_path):
    code = "import sys, wave_dsl.kernels; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_storages():
    assert internals.has_storage(X) and not internals.has_storage(X.to_sparse())
    assert internals.storage_id(X) == internals.storage_id(X[1].detach()) != internals.storage_id(X.clone())


def test_the_version_counter_counts_writes():
    x = X.clone()
    assert [internals.version_counter(x), internals.version_counter(x.add_(1))] == [0, 1]


def test_views():
    assert internals.is_view(X[0]) and not internals.is_view(X)
    assert internals.base_of(X[0][1:]) is X is internals.base_of(X)
    x = X.clone().requires_grad_() * 2
    assert [internals.is_unwritable_view(y) for y in (x, x[0], x.unbind()[0])] == [False, False, True]
    view = internals.untracked_view(x, [6])
    assert view.data_ptr() == x.data_ptr() and not internals.is_view(view)


def test_zero_tensors():
    assert internals.is_zero_tensor(torch._efficientzerotensor(3)) and not internals.is_zero_tensor(X * 0)


def test_batch_dims():
    batched = internals.add_batch_dim(X, 0, 1)
    assert batched.shape == (3,) and torch.equal(internals.remove_batch_dim(batched, 1, 2, 0), X)
    assert len(internals.remove_batch_dim(batched, 2, 0, 0)) == 0


def test_local_shard():
    from torch.distributed.tensor import DTensor

    sharded = torch.Tensor._make_wrapper_subclass(DTensor, (4, 3))
    DTensor._local_tensor.__set__(sharded, X)
    assert internals.local_shard(sharded) is X is internals.local_shard(X)


def test_tensor_guards():
    check = internals.TensorGuards(X, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    assert check(X + 1) and not any(map(check, (X.double(), X[:1], X.T.contiguous().T, torch._neg_view(X))))


def test_empty_on_cpu():
    x = internals.empty_on_cpu((2, 3), (1, 2), torch.int8)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.int8)


def test_gpus():
    if not torch.cuda.is_available():  # then PyTorch's own source shows that it still has them
        folder = Path(torch.__file__).parent
        text = "".join((folder / x).read_text() for x in ("_C/__init__.pyi", "_dynamo/trace_rules.py"))
        assert all(name in text for name in re.findall(r'"(_cuda_\w+)"', SOURCE.read_text()))
        assert callable(internals.empty_on_current_gpu)
        return
    index = internals.empty_on_current_gpu((2,), (1,), torch.int8).device.index
    assert internals.current_gpu() == index and internals.is_gpu_in_use(index)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_raw_stream(index) == stream.cuda_stream


@contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


QUESTIONS = {
    "forward mode": (lambda: internals.forward_ad_level() >= 0, forward_ad.dual_level),
    "hooks": (internals.has_saved_tensor_hooks, torch.autograd.graph.save_on_cpu),
    "recording": (internals.is_recording, lambda: FlopCounterMode(display=False)),
    "fake": (internals.fake_mode, FakeTensorMode),
    "autocast": (internals.is_any_autocast_enabled, lambda: torch.autocast("cpu")),
    "deterministic": (internals.is_deterministic, deterministic),
    "profiling": (internals.is_profiling, torch.autograd.profiler.profile),
    "attention": (lambda: not internals.has_every_attention_backend(), lambda: sdpa_kernel(SDPBackend.MATH)),
    "bf16": (
        lambda: internals.fp32_precision("mkldnn", "matmul") == "bf16",
        lambda: setting(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    ),
    "f16 sums": (
        internals.allows_fp16_accumulation,
        lambda: setting(torch.backends.cuda.matmul, "allow_fp16_accumulation", True),
    ),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_is_true_only_inside_its_context(name):
    question, context = QUESTIONS[name]
    with context():
        assert question()
    assert not question()


def test_any_requires_grad():
    assert internals.any_requires_grad(X, None, torch.nn.Parameter(X)) and not internals.any_requires_grad(
        X, 1
    )


def test_func_transforms():
    seen = []
    torch.vmap(lambda x: seen.append(internals.is_under_func_transform()) or x)(X)
    assert seen == [True] and not internals.is_under_func_transform()


def test_the_dispatcher():
    keys = internals.DispatchKeySet(internals.DispatchKey.CPU)
    keys |= internals.DispatchKeySet(internals.DispatchKey.AutogradCPU)
    result = internals.redispatch_below_autograd(torch.ops.aten.neg.default, keys, torch.nn.Parameter(X))
    assert torch.equal(result, -X) and not result.requires_grad
    assert internals.has_kernel_for("aten::mm", "AutocastCUDA")
    assert not internals.has_kernel_for("aten::neg", "AutocastCUDA")


class Seeing(BaseTorchFunctionMode):
    calls = 0

    def __torch_function__(self, *arguments, **keywords):
        self.calls += 1
        return super().__torch_function__(*arguments, **keywords)


def test_the_stack_of_function_modes():
    with torch.device("cpu"), Seeing() as mode:
        assert internals.function_mode_count() == 2 and internals.innermost_function_mode() is mode
        assert isinstance(internals.function_mode_at(0), internals.DeviceMode)
        with internals.without_innermost_function_mode():
            assert internals.function_mode_count() == 1
        assert internals.pop_function_mode() is mode and internals.function_mode_count() == 1
        internals.push_function_mode(mode)
        assert internals.innermost_function_mode() is mode


def test_a_new_function_mode_works_where_the_others_are_off():
    with Seeing() as outer, internals.without_torch_function():
        X.neg()
        with internals.allowing_a_new_function_mode(), Seeing() as inner:
            X.neg()
    assert (outer.calls, inner.calls) == (0, 1)


def test_on_real_tensors():
    with FakeTensorMode(), torch.device("meta"), internals.on_real_tensors():
        assert torch.ones(2).tolist() == [1, 1]


def test_without_functionalization():
    with FunctionalTensorMode():
        assert internals.without_functionalization(FunctionalTensor.to_functional(X)) is X
    assert internals.without_functionalization(X) is X


def test_profiled_range():
    with torch.autograd.profiler.profile() as profile, internals.profiled_range("wave::range", [X]):
        pass
    assert "wave::range" in [event.name for event in profile.function_events]


def test_the_choice_of_an_attention_backend():
    heads, keys = [torch.ones(1, 2, 4, 8)] * 3, internals.DispatchKeySet(internals.DispatchKey.CPU)
    assert internals.attention_backend(*heads) == SDPBackend.FLASH_ATTENTION.value
    assert internals.attention_backend_op.redispatch(keys, *heads) == SDPBackend.FLASH_ATTENTION.value


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_the_memory_format_of_a_convolution(order):
    x, weight = torch.ones(2, 3, 5, 5).to(memory_format=order), torch.ones(4, 3, 3, 3)
    backend = internals.conv_backend(x, weight, None, (1, 1), (0, 0), (1, 1), False, (0, 0), 1)
    assert F.conv2d(x, weight).is_contiguous(memory_format=internals.conv_memory_format(x, weight, backend))


@pytest.mark.parametrize(
    "forward,backward",
    [(torch.softmax, internals.softmax_backward), (torch.log_softmax, internals.log_softmax_backward)],
)
def test_the_backward_of_a_softmax(forward, backward):
    result = forward(x := torch.nn.Parameter(X), 1)
    torch.testing.assert_close(backward(X, result, 1, X.dtype), *torch.autograd.grad(result, x, X))


def test_assume():
    internals.assume(True)
    with pytest.raises(RuntimeError):
        internals.assume(False)


def test_a_torchscript_builtin():
    def negate(x):
        raise NotImplementedError

    internals.register_torchscript_builtin(negate, "aten::neg")
    assert torch.jit._builtins._find_builtin(negate) == "aten::neg"


def test_the_extension_is_a_shared_library():
    assert ctypes.CDLL(internals.EXTENSION_FILE).PyInit__C


def test_native_ops():
    assert all(map(internals.is_native_op, (torch.add, F.gelu, torch.linalg.inv, torch.fft.fft)))
    assert not any(map(internals.is_native_op, (abs, torch.get_num_threads)))


def test_where_modules_keep_their_members_and_hooks():
    module = torch.nn.BatchNorm1d(2)
    module.child = torch.nn.ReLU()
    members = {name for table in internals.MODULE_MEMBER_TABLES for name in vars(module)[table]}
    assert {"weight", "running_mean", "child"} <= members
    hooks = torch.nn.modules.module
    with hooks.register_module_forward_hook(print), hooks.register_module_forward_pre_hook(repr):
        assert [[*table.values()] for table in internals.global_forward_hooks()] == [[print], [repr]]


def test_dynamo():
    """How Wave uses the rest of `import_dynamo()` is tested in interop/test_*graphs.py."""
    dynamo, seen = internals.import_dynamo(), []
    comptime = dynamo.comptime

    def look(context):
        graph = internals.dynamo_tracer(context).output
        seen.append((internals.dynamo_variable(context, "pair").realize(), graph.side_effects))

    @torch.compile(backend="eager", fullgraph=True)
    def function(x):
        pair = x, 2
        comptime(look)
        return pair[0] * pair[1]

    function(X)
    ((pair, _),) = seen
    assert isinstance(pair, dynamo.TupleVariable) and isinstance(pair.items[1], dynamo.ConstantVariable)


def test_an_added_pass_sees_inductors_graph(monkeypatch):
    from torch._inductor.fx_passes import post_grad  # slow to import

    seen = []
    monkeypatch.setattr(post_grad, "pass_patterns", [*post_grad.pass_patterns])
    internals.add_inductor_pass(lambda graph: seen.extend(node.target for node in graph.nodes))
    torch.compile(lambda x: x.view(3, 2), options={"fx_graph_cache": False})(X)
    assert torch.ops.aten.reshape.default in seen


def test_a_wrapper_subclass_sees_the_ops_behind_copies_and_views():
    seen = []

    class Watched(torch.Tensor):
        __torch_function__ = internals.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket)
            if op.overloadpacket is internals.ITEM_OP:
                return 1.0
            result = op(torch.empty_strided(args[0].shape, args[0].stride()), *args[1:], **(kwargs or {}))
            return watched(result.shape, result.stride())

    def watched(shape, strides):
        return internals.make_wrapper_subclass(Watched, shape, strides, 0, dtype=torch.float32, device="meta")

    watched((), ()).item(), watched((), ()).double(), watched((2, 3), (1, 2)).reshape(6)
    assert seen == [internals.ITEM_OP, internals.COPY_OP, torch.ops.aten.clone, internals.UNTRACKED_VIEW_OP]
    assert internals.NEGATED_VIEW_OP(X).is_neg()
