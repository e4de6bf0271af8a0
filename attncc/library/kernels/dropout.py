"""Which weights dropout keeps. That is a hash of the seed and a score's place, so both passes can work it out.

The query and the key are hashed apart, once for each row and column of a tile. A score then takes two multiplications.
"""

import triton.language as tl

from attncc.library.kernels.arguments import Constant, Dropout, Value, helper

_OF_QUERIES, _OF_KEYS = tl.constexpr(0x9E3779B1), tl.constexpr(0x85EBCA6B)
"""Odd multipliers, whose bits have no pattern."""


@helper
def _stir(x: Value, MULTIPLIER: Constant) -> Value:
    x = x.to(tl.uint32) * MULTIPLIER
    return x ^ (x >> 15)


@helper
def _hash(x: Value) -> Value:
    return _stir(_stir(x, _OF_QUERIES), _OF_KEYS)


@helper
def streams(seed: Value, b: Value) -> Value:
    """For a sequence: a random number for its queries, and one for its keys. Without dropout there is no `seed`."""
    numbers = ()
    if seed is not None:
        numbers = _hash(tl.load(seed).to(tl.uint32) + b), _hash(tl.load(seed + 1).to(tl.uint32) + b)
    return numbers


@helper
def factors(streams: Value, dropout: Dropout, h: Value, q_idx: Value, kv_idx: Value) -> Value:
    """0 for a weight that is dropped, and otherwise 1. LLVM would put a choice of the weights after their rounding.

    Without the last squaring, two rows whose hashes have a small ratio would be correlated.
    """
    of_head = _hash(streams[0] + h)
    query, key = _stir(of_head + q_idx, _OF_QUERIES) | 1, _stir(streams[1] + kv_idx, _OF_KEYS) | 1
    odd = query * key + (of_head << 1)
    return tl.where((odd * odd).to(tl.int32) > dropout.threshold, 1.0, 0.0)
