"""The reference's dropout stream, which the op tests hold every backend to."""

import pytest
import torch
import triton
import triton.language as tl

from transformer_kernels.reference import dropout

from ..support.interpreter import interpreting

SEED = torch.tensor([0x0123_4567_89AB_CDEF])


@triton.jit
def _philox(seed, counter, out, ROUNDS: tl.constexpr):
    c0, c1 = tl.load(counter).to(tl.uint32), tl.load(counter + 1).to(tl.uint32)
    c2, c3 = tl.load(counter + 2).to(tl.uint32), tl.load(counter + 3).to(tl.uint32)
    words = tl.philox(tl.load(seed), c0, c1, c2, c3, ROUNDS)
    for i in tl.static_range(4):
        tl.store(out + i, words[i].to(tl.int64))


def test_generator_is_philox():
    counter, expected = torch.tensor([1, 0xFFFF_FFFF, 3, 0x8000_0000]), torch.zeros(4).long()
    with interpreting():
        _philox[(1,)](SEED, counter, expected, dropout.ROUNDS)
    assert torch.equal(torch.cat(dropout.philox(list(counter), SEED)), expected)


def test_every_bit_of_each_call_is_used():
    row = torch.zeros(1, dtype=torch.int64)
    words = torch.stack(dropout.philox([torch.arange(4), row, row, row], SEED))
    draws = torch.cat([words & 0xFFFF, words >> 16]).flatten().sort().values
    for count, draw in enumerate(draws.tolist()):
        kept = dropout.drop_rows(torch.ones(32), draw / 2**16, SEED)
        assert (kept == 0).sum() == count


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_rate_and_mean(p):
    out = dropout.drop_planes(torch.ones(4, 500, 500), p, SEED)
    deviation = (p * (1 - p) / out.numel()) ** 0.5
    assert abs((out == 0).double().mean() - p) < 4 * deviation + 2**-17
    assert abs(out.double().mean() - 1) < 4 * deviation / (1 - p)


def test_neighbours_planes_and_seeds_are_independent():
    a, b = (dropout.drop_planes(torch.ones(2, 400, 400), 0.5, s) - 1 for s in (SEED, SEED + 1))
    for other in (a.roll(1, 0), a.roll(1, 1), a.roll(1, 2), a.roll(8, 2), b):
        assert (a * other).mean().abs() < 4 / a.numel() ** 0.5 * 2**0.5


def test_a_rate_of_one_drops_everything():
    assert not dropout.drop_rows(torch.ones(100, 1000), 1.0, SEED).any()
