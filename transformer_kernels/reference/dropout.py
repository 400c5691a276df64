"""The dropout stream that every backend shares.

A Philox4x32-7 call, keyed by the seed, gives four words of two 16-bit draws. Four calls serve 32
columns of one row of a plane: column 32g + 8j + 2t + h takes half h of word j of the call with
counter (4g + t, row's low word, plane, row's high word). That is how tensor cores spread a row over
threads, so no draw has to move. An element is dropped if its draw is below the threshold.
"""

import math

import torch
from torch import Tensor

DRAWS = 1 << 16
ROUNDS = 7
_WORD = 0xFFFFFFFF


def draw_seed(p: float, device: torch.device) -> Tensor | None:
    """A tensor from torch's generator, so that checkpointing and CUDA graphs replay it."""
    return torch.randint(1 << 62, (1,), device=device) if p else None


def draw_seeds(count: int, device: torch.device) -> tuple[Tensor, ...]:
    """In one draw. Each is aligned as a tensor of its own is, so no kernel compiles anew."""
    return torch.randint(1 << 62, (count, 2), device=device).narrow(1, 0, 1).unbind()


def threshold_and_scale(p: float) -> tuple[int, float]:
    """The scale follows the rounded rate, which keeps the expected value exact."""
    threshold = math.floor(p * DRAWS + 0.5)
    return threshold, DRAWS / (DRAWS - threshold) if threshold < DRAWS else 0.0


def _multiply(word: Tensor, constant: int) -> tuple[Tensor, Tensor]:
    # int64 wraps around, which leaves all 64 bits of the unsigned product in place.
    product = word * constant
    return (product >> 32) & _WORD, product & _WORD


def philox(counter: list[Tensor], seed: Tensor) -> list[Tensor]:
    """Four 32-bit words from four, all held in int64 tensors that broadcast together."""
    c0, c1, c2, c3 = counter
    key0, key1 = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(ROUNDS):
        high0, low0 = _multiply(c0, 0xD2511F53)
        high2, low2 = _multiply(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ key0, low2, high0 ^ c3 ^ key1, low0
        key0, key1 = (key0 + 0x9E3779B9) & _WORD, (key1 + 0xBB67AE85) & _WORD
    return [c0, c1, c2, c3]


def drop_planes(
    x: Tensor, p: float, seed: Tensor | None, first_plane: int = 0, first_row: int = 0
) -> Tensor:
    """Dropout on `[..., rows, cols]`, whose leading dimensions count the planes."""
    if not p:
        return x
    seed = draw_seed(p, x.device) if seed is None else seed
    assert seed is not None
    *batch, rows, cols = x.shape
    plane = torch.arange(math.prod(batch), device=x.device)[:, None, None] + first_plane
    row = torch.arange(first_row, first_row + rows, device=x.device)[:, None]
    call = torch.arange((cols + 31) // 32 * 4, device=x.device)
    words = philox([call, row & _WORD, plane, row >> 32], seed)
    draws = torch.stack([word >> shift & 0xFFFF for word in words for shift in (0, 16)], dim=-1)
    draws = draws.view(*draws.shape[:2], (cols + 31) // 32, 4, 4, 2).transpose(-2, -3).flatten(2)
    threshold, scale = threshold_and_scale(p)
    keep = draws[..., :cols].reshape(x.shape) >= threshold
    return x * keep * scale


def drop_rows(x: Tensor, p: float, seed: Tensor | None) -> Tensor:
    """Dropout on `[..., cols]`, taken as one plane."""
    if not p:
        return x
    return drop_planes(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), p, seed).reshape(x.shape)
