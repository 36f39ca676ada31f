"""A recurrence keeps its state on the chip, and leaves its loop when it can."""

import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read

B, H, K, T = wave.symbols("B H K T")


def test_an_rnns_state_stays_on_the_chip():
    @wave.kernel
    def rnn(x: Memory[B, T, H], w: Memory[H, K]):
        states = wave.zeros((B, T, H), f32)

        @wave.loop(T, init_args=[Register[B, H, f32](0)])
        def _(h):
            wave.write(h := wave.tanh(read(x) + wave.mma(wave.rename(h, {H: K}), read(w), dim=K)), states)
            return h

        return states

    x, peer = torch.randn(32, 6, 64), torch.nn.RNN(64, 64, bias=False, batch_first=True).requires_grad_(False)
    peer.weight_ih_l0.copy_(torch.eye(64))
    counts = rnn.simulate(x, peer.weight_hh_l0)
    assert_close(counts.result, peer(x)[0])
    assert (counts.launches, counts.stores.bytes) == (1, x.nbytes)
    assert counts.loads.bytes <= x.nbytes + counts.workgroups * peer.weight_hh_l0.nbytes
    assert not rnn.compile(x, peer.weight_hh_l0)._jit.launches[0].interface.workspace


def test_each_workgroup_leaves_a_loop_when_its_own_rows_are_finished():
    @wave.kernel([wave.WorkgroupConstraint(B, 128)])
    def spend(prices: Memory[T, B], budgets: Memory[B]):
        return wave.loop(T, [read(budgets)], until=lambda left: left <= 0)(lambda left: left - read(prices))

    prices, budgets = torch.ones(1000, 256), torch.full((256,), 3.0)
    budgets[200] = 10
    counts = spend.simulate(prices, budgets)
    assert not counts.result.any()
    assert counts.tensors["prices"].loads.bytes == (3 + 10) * 128 * prices.itemsize
