"""A program gives the same values, errors and gradients with `accelerate` as without."""

import threading
from contextlib import nullcontext
from functools import partial
from math import inf, nan
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from wave_dsl import kernels
from wave_dsl.jit.kernel import JitKernel

attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _interpreted(run_on):
    run_on("interpret")


def outcome(program):
    torch.manual_seed(0)
    try:
        return program()
    except Exception as error:
        return type(error), str(error)[:60]


def same(program, fails=False):
    """Gives the report. `fails` says whether PyTorch raises, or is None where it may or may not."""
    want = outcome(program)
    with kernels.accelerate(force=True) as report:
        got = outcome(program)
    if fails is None:
        fails = isinstance(want[0], type)
    if fails:
        assert isinstance(want[0], type) and isinstance(got[0], type) and got == want
    else:
        assert_close(got, want, equal_nan=True, check_stride=torch.is_tensor(want))
    return report


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def with_one(value, x, place):
    x[place] = value
    return x


CLASSES = torch.tensor([0, 3, 1])

MISTAKES = {
    "a token past the table": lambda: F.embedding(torch.tensor([0, 5]), draw(5, 2)),
    "one negative token": lambda: F.embedding(torch.tensor([[-1]]), draw(5, 2)),
    "a class past the last": lambda: F.cross_entropy(draw(3, 3), CLASSES),
    "the same in training": lambda: F.cross_entropy(draw(3, 3).requires_grad_(), CLASSES),
    "the same with smoothing": lambda: F.cross_entropy(draw(3, 3), CLASSES, label_smoothing=0.1),
    "classes of 32 bits": lambda: F.cross_entropy(draw(3, 4), CLASSES.int()),
    "a narrower weight": lambda: F.layer_norm(draw(3, 4), [4], torch.ones(4)),
    "a bool for a dimension": lambda: F.softmax(draw(3, 4), True),
    "a list for a tensor": lambda: F.layer_norm([1.0], [1]),
    "a mask and is_causal": lambda: attend(*draw(3, 1, 4, 2), draw(4, 4), is_causal=True),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_pytorchs_error(mistake):
    same(MISTAKES[mistake], fails=True)


@pytest.mark.parametrize("mistake", ["a token past the table", "a class past the last"])
def test_a_bad_index_raises_in_a_graph_too(mistake):
    same(torch.compile(MISTAKES[mistake], backend="aot_eager", fullgraph=True), fails=True)


def heads():
    return draw(1, 2, 6, 4)


EXTREMES = {
    "a hidden value of NaN": lambda f: f(heads(), heads(), with_one(nan, heads(), (0, 0, 5)), is_causal=True),
    "a value after every query": lambda f: f(
        heads()[:, :, :2], heads(), with_one(inf, heads(), (0, 0, 5)), is_causal=True
    ),
    "a masked key of NaN": lambda f: f(
        heads(), with_one(nan, heads(), (0, 0, 5)), heads(), torch.arange(6).expand(6, 6) < 5
    ),
    "a query of NaN": lambda f: f(with_one(nan, heads(), (0, 0, 1)), heads()[:, :, :1], heads()[:, :, :1]),
    "a row that sees no key": lambda f: f(heads(), heads(), heads(), torch.ones(6, 6).tril(-1).bool()),
    "a row of the least float": lambda f: f(
        heads(), heads(), heads(), with_one(torch.finfo(torch.float64).min, draw(6, 6), 0)
    ),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("case", EXTREMES)
def test_attention_spreads_what_is_not_finite_as_pytorch_does(case, is_compiled):
    torch.compiler.reset()

    def model(*args, **kwargs):
        return attend(*args, **kwargs)

    same(partial(EXTREMES[case], torch.compile(model, backend="aot_eager") if is_compiled else model))


@pytest.mark.parametrize("hidden", [-inf, -1e30, 1e30, torch.finfo(torch.float64).min])
def test_a_row_that_sees_no_key_has_pytorchs_gradients(hidden):
    def program():
        inputs = [heads().requires_grad_() for _ in range(3)]
        return grad(attend(*inputs, with_one(hidden, draw(6, 6), 0)).sin().sum(), inputs)

    same(program)


def test_a_causal_row_that_sees_only_padding_has_pytorchs_gradients():
    def program():
        inputs, padding = (
            [heads().requires_grad_() for _ in range(3)],
            with_one(-1e30, draw(1, 6), (0, [0, 1])),
        )
        return grad(attend(*inputs, padding, is_causal=True).sin().sum(), inputs)

    same(program)


@pytest.mark.parametrize("width", [1, 3])
def test_a_norm_of_an_image_keeps_pytorchs_layout(width):
    same(lambda: F.rms_norm(draw(2, 2, width, 4).permute(0, 3, 1, 2), [width]))


def test_a_sum_over_nothing_is_pytorchs():
    same(lambda: F.conv2d(draw(1, 0, 2, 2), draw(2, 0, 1, 1)))
    same(lambda: F.max_pool2d(draw(1, 2, 2, 2), True), fails=True)
    same(lambda: F.cross_entropy(draw(0), draw(0)))
    same(lambda: F.linear(draw(2, 0), draw(3, 0), draw(3)))
    same(lambda: draw(2, 2, 0) @ draw(2, 0, 3))
    same(lambda: attend(heads(), draw(1, 2, 0, 4), draw(1, 2, 0, 4)))
    same(lambda: attend(draw(1, 2, 6, 0), draw(1, 2, 6, 0), heads()))


def test_ties_keep_pytorchs_order():
    same(lambda: torch.randint(3, (4, 200)).float().topk(5).indices)
    assert same(lambda: draw(4, 200).topk(5, largest=False).indices).wave == {"topk": 1}


LAYERS = {
    "linear": (F.linear, [(2, 3, 4), (5, 4), (5,)]),
    "matmul": (torch.matmul, [(2, 3, 4), (4, 3)]),
    "matmul of stacks": (lambda a, b: a.transpose(0, 1) @ b, [(2, 3, 2, 4), (3, 1, 4, 2)]),
    "addmm": (torch.addmm, [(2,), (3, 4), (4, 2)]),
    "softmax": (lambda x: x.softmax(1), [(2, 3, 4)]),
    "log_softmax": (lambda x: F.log_softmax(x, -1), [(3, 4)]),
    "layer_norm": (lambda x, weight, bias: F.layer_norm(x, [4], weight, bias), [(3, 4), (4,), (4,)]),
    "rms_norm": (lambda x, weight: F.rms_norm(x, [4], weight), [(3, 4), (4,)]),
    "cross_entropy": (lambda x: F.cross_entropy(x, CLASSES, reduction="none"), [(3, 4)]),
    "scaled_dot_product_attention": (attend, [(1, 2, 3, 4)] * 3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_training_runs_in_the_library_both_ways(name):
    layer, shapes = LAYERS[name]
    inputs = [draw(*shape).requires_grad_() for shape in shapes]
    with kernels.accelerate(force=True) as report:
        loss = layer(*inputs).sin().sum()
    with mock.patch.object(JitKernel, "run", autospec=True, side_effect=JitKernel.run) as run:
        got = grad(loss, inputs)
    assert report.wave == {name.split()[0]: 1} and run.called
    assert_close(got, grad(layer(*inputs).sin().sum(), inputs))


@pytest.mark.parametrize("name", LAYERS)
def test_a_tensor_may_change_in_place_exactly_where_pytorch_allows_it(name):
    layer, shapes = LAYERS[name]

    def program(trained, changed):
        leaves = [draw(*shape).requires_grad_(i in trained) for i, shape in enumerate(shapes)]
        inputs = [x.clone() for x in leaves]
        result = layer(*inputs)
        [*inputs, result][changed].mul_(2)
        return grad(result.sin().sum(), [leaves[i] for i in trained])

    places = range(len(shapes))
    for trained in (places, *([i] for i in places)):
        for changed in (*places, -1):
            assert same(partial(program, trained, changed), fails=None).wave


def second_order(f, *inputs):
    first = grad(f(*inputs).sin().sum(), inputs, create_graph=True)
    return grad(sum(x.square().sum() for x in first), inputs)


def forward_mode(f, *inputs):
    with forward_ad.dual_level():
        return [*forward_ad.unpack_dual(f(*[forward_ad.make_dual(x, x.cos()) for x in inputs]))]


DERIVATIVES = {
    "second order": second_order,
    "batched": lambda f, *inputs: torch.autograd.functional.jacobian(f, inputs, vectorize=True),
    "forward mode": forward_mode,
    "torch.func": lambda f, *inputs: [torch.func.jacrev(f)(*inputs)],
    "of zeros without memory": lambda f, *inputs: grad(f(*inputs).sgn().sum(), inputs),
}


@pytest.mark.parametrize("how", DERIVATIVES)
@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_derivative_is_pytorchs(name, how):
    layer, shapes = LAYERS[name]
    fails = layer is attend and how in ("second order", "forward mode")
    same(lambda: DERIVATIVES[how](layer, *[draw(*shape).requires_grad_() for shape in shapes]), fails)


@pytest.mark.parametrize("name", LAYERS)
def test_a_graphs_gradients_may_be_batched(name):
    layer, shapes = LAYERS[name]
    torch.compiler.reset()
    model = torch.compile(lambda *inputs: layer(*inputs).sin(), backend="aot_eager")

    def program():
        inputs = [draw(*shape).requires_grad_() for shape in shapes]
        result = model(*inputs)
        return grad(result, inputs, draw(2, *result.shape), is_grads_batched=True)

    same(program)


@pytest.mark.parametrize("overflow", [inf, -inf, nan])
@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_that_has_overflowed_spreads_as_in_pytorch(name, overflow):
    layer, shapes = LAYERS[name]

    def program():
        inputs = [draw(*shape).requires_grad_() for shape in shapes]
        result = layer(*inputs)
        incoming = draw(*result.shape)
        incoming[..., 0] = overflow
        return grad(result, inputs, incoming)

    same(program)


@pytest.mark.parametrize("name", LAYERS)
def test_an_infinite_input_spreads_through_gradients_as_in_pytorch(name):
    layer, shapes = LAYERS[name]

    def program(place):
        inputs = [draw(*shape) for shape in shapes]
        inputs[place][..., 0] = inf
        result = layer(*[x.requires_grad_() for x in inputs])
        return result, grad(result, inputs, draw(*result.shape))

    for place in range(len(shapes)):
        same(partial(program, place))


@pytest.mark.parametrize("size", [(4, 4), (1, 4), (4, 1)])
@pytest.mark.parametrize("channels", [1, 3])
def test_one_channel_passes_its_layout_on(channels, size):
    def program():
        image = torch.randn(2, channels, *size).to(memory_format=torch.channels_last)
        grey = F.conv2d(image, torch.randn(1, channels, 1, 1))
        features = F.conv2d(F.rms_norm(grey, size), torch.randn(2, 1, 3, 3), padding=1)
        return grey.stride(), features.stride(), features

    same(program)


@pytest.mark.parametrize(
    "size,taps,options",
    [
        ((9, 23), 3, {"padding": 1}),
        ((21, 8), (2, 5), {"stride": (2, 1), "dilation": (3, 1), "bias": False}),
        ((7, 7), 3, {"stride": 2, "padding": (4, 0)}),
        ((3, 3), 3, {"padding": "valid"}),
        ((8, 9), (3, 5), {"padding": "same"}),
        ((8, 9), (3, 4), {"padding": "same"}),
    ],
)
def test_a_depthwise_layer(size, taps, options, run_on):
    run_on("cpu")
    layer = nn.Conv2d(6, 6, taps, groups=6, **options).requires_grad_(False)
    assert same(lambda: layer(torch.randn(2, 6, *size))).wave == {"conv2d": 1}


def test_a_depthwise_layer_keeps_pytorchs_errors_and_infinities():
    def convolve(channels, weight, stride=(1, 1), padding=(0, 0), dilation=(1, 1)):
        return F.conv2d(draw(1, channels, 4, 4), weight, None, stride, padding, dilation, 3)

    weight = draw(3, 1, 3, 3)
    same(lambda: convolve(6, weight), fails=True)
    for moves in (
        [2, "same"],
        [1, "full"],
        [True],
        [(0, 1)],
        [(1.0, 1)],
        [(1, 1), (-1, 0)],
        [(1, 1), (0, 0), (2, 1)],
    ):
        same(partial(convolve, 3, weight, *moves), fails=True)
    assert not same(lambda: convolve(3, weight * inf, padding=(1, 1))).wave
    with torch.device("meta"), kernels.accelerate(force=True):
        assert convolve(3, weight.to("meta")).shape == (1, 3, 2, 2)


@pytest.mark.parametrize("stride", [1, (1, 1)])
def test_without_onednn_a_window_keeps_pytorchs_nans(stride, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    image, weight = with_one(inf, torch.rand(16, 2, 9, 9), (0, 0, 4, 4)), torch.rand(2, 1, 3, 3)
    assert not same(lambda: F.conv2d(image, weight, None, stride, (0, 0), (1, 1), 2)).wave


def test_python_functions_still_reach_subclasses_other_modes_and_torchscript():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append((cls, func, types))
            return super().__torch_function__(func, types, args, kwargs)

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((Watching, func))
            return func(*args, **(kwargs or {}))

    x = draw(2, 3)
    watched, before = x.as_subclass(Watched), F.handle_torch_function
    with Watching(), kernels.accelerate():
        F.hardtanh(x)
    with kernels.accelerate(force=True) as report:
        with Watching():
            F.hardtanh(x)
        F.hardtanh(watched)
        with pytest.raises(ValueError, match="min_val"):
            F.hardtanh(x, 1, 0)
        F.softmax(x, 1)
        scripted = torch.jit.script(nn.Mish())
    assert seen == [*[(Watching, F.hardtanh)] * 2, (Watched, F.hardtanh, (Watched,))]
    assert report.wave == {"softmax": 1} and F.handle_torch_function is before
    assert_close(scripted(x), F.mish(x))


def test_a_graph_keeps_a_convolutions_channels_last():
    torch.compiler.reset()
    model = torch.compile(lambda *inputs: F.conv2d(*inputs), backend="aot_eager")
    same(lambda: model(draw(2, 4, 4, 8), draw(2, 4, 2, 3).to(memory_format=torch.channels_last)))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.11 itself divides by zero, and dies")
def test_grouped_attention_may_have_no_heads():
    same(lambda: attend(*[draw(1, 0, 2, 8)] * 3, enable_gqa=True))


def test_inference_mode_records_no_gradient_even_if_asked():
    x = draw(3, 3).requires_grad_()
    with torch.inference_mode(), torch.enable_grad(), kernels.accelerate(force=True):
        assert not (x @ x).requires_grad


def test_an_anomaly_is_blamed_on_pytorchs_function():
    with torch.autograd.set_detect_anomaly(True), pytest.warns(UserWarning, match="SoftmaxBackward0"):
        same(lambda: torch.tensor([inf, 1.0], requires_grad=True).softmax(0)[0].backward(), fails=True)


def test_a_hook_runs_once_for_a_tensor_in_two_places():
    def program():
        x = draw(4).requires_grad_()
        x.register_hook(lambda grad: grad * 2)
        return second_order(lambda x: F.layer_norm(x, [4], x), x)

    assert same(program).wave


def test_views_of_a_compiled_result_keep_their_gradients():
    def model(x):
        y = x.softmax(1)
        return y[0], y.T

    def program():
        x = draw(2, 3).requires_grad_()
        return grad(sum(y.sin().sum() for y in torch.compile(model, backend="aot_eager")(x)), x)

    same(program)


def test_a_model_that_is_one_graph_stays_one():
    model = torch.compile(lambda x: x.softmax(0).unflatten(0, (2, 2)), backend="aot_eager", fullgraph=True)
    same(lambda: model(draw(4)))


def test_a_default_device_is_no_obstacle():
    with torch.device("cpu"):
        assert same(lambda: draw(4).softmax(0)).wave


@pytest.fixture
def less_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def test_a_product_follows_the_precision_that_was_asked_for(less_precision):
    assert not same(lambda: torch.randn(32, 32) @ torch.randn(32, 32)).wave
    assert same(lambda: draw(4, 4) @ draw(4, 4)).wave


def test_deterministic_mode_has_pytorchs_kernels():
    torch.use_deterministic_algorithms(True)
    try:
        assert not same(lambda: draw(4, 4).softmax(0)).wave
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_a_chosen_backend_of_attention_runs(backend):
    with sdpa_kernel(backend):
        report = same(lambda: attend(heads(), heads(), heads()))
    assert not report.wave and "sdpa_kernel" in str(report)


class Rounding(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result.round() if func is F.linear else result


@pytest.mark.parametrize(
    "context", [Rounding, partial(torch.autograd.graph.saved_tensors_hooks, torch.round, torch.clone)]
)
def test_what_the_user_put_around_the_block_still_acts(context):
    def program():
        x = draw(3, 3).requires_grad_()
        return grad(F.layer_norm(F.linear(x, x), [3]).sin().sum(), x)

    with context():
        same(program)


def test_pytorchs_tools_see_pytorchs_ops():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    with kernels.accelerate(force=True):
        with FlopCounterMode(display=False) as counter:
            layer(x)
        programs = [torch.export.export(layer, (x,), strict=strict) for strict in (False, True)]
    assert counter.get_total_flops() == 2 * 2 * 4 * 4
    assert all("aten.linear" in str(program.graph) for program in programs)


def test_fx_records_the_same_graph():
    def model(x, weight):
        return F.cross_entropy(F.linear(x, weight).softmax(1), x)

    want = torch.fx.symbolic_trace(model).code
    with kernels.accelerate(force=True):
        assert torch.fx.symbolic_trace(model).code == want


def padded(module, training=False, context=torch.no_grad):
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [0]])
    with context():
        if isinstance(module, nn.MultiheadAttention):
            return module.train(training)(x, x, x, padding, need_weights=False)[0]
        return module.train(training)(x, src_key_padding_mask=padding)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoder(encoder_layer(), 2),
        encoder_layer,
        lambda: nn.MultiheadAttention(8, 2, batch_first=True),
    ],
)
def test_a_fused_inference_path_is_taken_where_pytorch_takes_it(build):
    assert not same(lambda: padded(build())).wave
    assert same(lambda: padded(build(), training=True)).wave
    assert same(lambda: padded(build(), context=nullcontext)).wave


def test_the_fused_path_outlasts_another_threads_block():
    def open_and_close():
        with kernels.accelerate(force=True):
            pass

    def program():
        thread = threading.Thread(target=open_and_close)
        thread.start()
        thread.join()
        return padded(nn.TransformerEncoder(encoder_layer(), 1))

    same(program)
    assert nn.modules.transformer.torch is torch
