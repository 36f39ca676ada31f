"""`foreach` against the Python loop that it stands for."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, read, write

M, N = wave.symbols("M N")

pytestmark = pytest.mark.not_on("cuda", "rocm")  # tests/backends/gpu/drivers has lists on a GPU


@wave.kernel
def descend(weight: Memory[...], grad: Memory[...], rate: float):
    write(read(weight) - rate * read(grad), weight)


@wave.kernel
def add_squares(x: Memory[...], total: Memory[()]):
    wave.atomic_add(wave.sum(read(x) * read(x), dim=...), total)


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def test_items_of_any_shape_strides_and_dtype_are_updated_in_place(set_threads):
    set_threads(2)
    weights = randn((), (0,), (1,), (7,), (8,), (5000,), (33, 65), (1, 9), (9, 1), (5, 3, 3))
    weights += [torch.randn(12)[1:], torch.randn(21)[3:], torch.randn(6, 9)[:, 2:], torch.randn(7).half()]
    grads = [torch.randn_like(x) for x in weights]
    for rate in (0.5, 0.25):
        want = [weight - rate * grad for weight, grad in zip(weights, grads)]
        versions = [x._version for x in weights]
        assert descend.foreach(weights, grad=tuple(grads), rate=rate) is None
        assert_close(weights, want, rtol=0, atol=0)
        assert [x._version - 1 for x in weights] == versions
        grads = [x.clone() for x in grads]


def test_results_come_back_as_lists_and_other_arguments_go_to_every_call():
    table = torch.randn(5)

    @wave.kernel
    def centre(x: Memory[M, N], scale: Memory[()], bias: Memory[N] = None):
        offsets = read(wave.constant(table, wave.dim("T", 5)), at={wave.dim("T", 5): wave.index(M) % 5})
        mean = wave.sum(read(x), dim=N) / N
        return (read(x) - mean) * read(scale) + offsets, mean

    inputs, scale = randn((3, 20), (70, 12), (2, 300)), torch.tensor(2.0)
    for _ in range(2):
        want = [(x - x.mean(1, True)) * 2 + table[torch.arange(len(x)) % 5, None] for x in inputs]
        assert_close(centre.foreach(inputs, scale), (want, [x.mean(1) for x in inputs]))
        table += 1
    assert centre.foreach([], scale) == []


def test_all_items_may_add_to_one_total():
    inputs, total = [torch.randint(3, (n,)).float() for n in (4, 70_000, 300, 8)], torch.ones(())
    add_squares.foreach(inputs, total)
    assert total == 1 + torch.cat(inputs).square().sum()


@pytest.mark.cpu_suffices
def test_positions_are_those_of_each_item():
    @wave.kernel
    def number(x: Memory[...]):
        return read(x) + wave.index(x.dims[-1]) + x.dims[0]

    inputs = randn((3, 4), (5, 8))
    assert_close(number.foreach(inputs), [x + torch.arange(x.shape[1]) + len(x) for x in inputs])


@pytest.mark.cpu_suffices
@pytest.mark.slow
def test_more_items_than_one_table_holds():
    weights = [*torch.randn(1100, 8)]
    want = [x * 0.5 for x in weights]
    descend.foreach(weights, [x.clone() for x in weights], 0.5)
    assert_close(weights, want)


@pytest.mark.cpu_suffices
def test_items_that_share_memory_give_what_the_loop_gives():
    """The first call has nothing shared, so that the others meet its plan."""
    for picks in ["ab cd", "aa cd", "ab ca", "ab bc", "ab ab", "ab cc", "ae cd", "ab ec", "ab cd"]:
        flat = torch.randn(40)
        want = flat.clone()

        def lists(x, picks=picks):
            views = dict(zip("abcde", (x[n : n + 8] for n in (0, 16, 24, 32, 4))))
            return [[views[name] for name in word] for word in picks.split()]

        if picks == "ab ec":
            with pytest.raises(wave.WaveError, match="overlaps"):
                descend.foreach(*lists(flat), 0.5)
        else:
            descend.foreach(*lists(flat), 0.5)
            for weight, grad in zip(*lists(want)):
                weight -= 0.5 * grad
        assert torch.equal(flat, want), picks


@pytest.mark.cpu_suffices
@pytest.mark.slow
def test_a_change_to_what_the_function_reads_is_seen():
    factors, counter = [2], itertools.count()

    @wave.kernel
    def scale(x: Memory[N]):
        return read(x) * factors[0]

    @wave.kernel
    def count(x: Memory[N]):
        return read(x) * next(counter)

    ones = [torch.ones(3), torch.ones(3)]
    for factors[0] in (2, 3):
        assert [x[0] for x in scale.foreach(ones)] == [factors[0]] * 2
    assert [x[0] for x in count.foreach(ones)] == [0, 1]

    @wave.kernel
    def add_first(x: Memory[N]):
        write(read(x) + ones[0][0].item(), x)

    add_first.foreach(ones)
    assert [x[0] for x in ones] == [2, 3]


@pytest.mark.cpu_suffices
def test_autograd_and_graphs_see_each_call():
    @wave.kernel
    def double(x: Memory[N]):
        return read(x) * 2

    double.register_backward(lambda grad: grad * 2)
    inputs = [x.requires_grad_() for x in randn(3, 4)]
    sum(x.sum() for x in double.foreach(inputs)).backward()
    assert [x.grad.tolist() for x in inputs] == [[2] * 3, [2] * 4]
    compiled = torch.compile(lambda xs: double.foreach(xs), backend="aot_eager", fullgraph=True)
    assert_close(compiled(inputs), [x * 2 for x in inputs])
    with pytest.raises(wave.WaveError, match="leaf"):
        descend.foreach(inputs, randn(3, 4), 1)


def shrunk(x):
    x.untyped_storage().resize_(4)
    return x


MISTAKES = {
    "has 2 items, but `grad` has 1": lambda x, y: ([x, y], [y], 1),
    "no list of tensors": lambda x, y: (x, y, 1),
    "size": lambda x, y: ([x, y], [y.clone(), torch.ones(5)], 1),
    "`rate` is a scalar": lambda x, y: ([x], [y], [1]),
    "must be a tensor": lambda x, y: ([x, y], [y.clone(), "y"], 1),
    "not a dense tensor": lambda x, y: ([x, y], [y.clone(), y.to_sparse()], 1),
    "shrunk": lambda x, y: ([x, y], [y.clone(), shrunk(y.clone())], 1),
}


@pytest.mark.cpu_suffices
@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_item_is_refused_before_any_is_written(message):
    descend.foreach(randn(8, 8), randn(8, 8), 1)
    x = torch.ones(8)
    with pytest.raises(wave.WaveError, match=message):
        descend.foreach(*MISTAKES[message](x, torch.ones(8)))
    assert x.tolist() == [1] * 8
