"""Kernels that between them use the Triton that attention is written in. All take the same arguments.

Q, K, V and O are descriptors of [heads, length, 64] tensors, and q, k, v and o point to such tensors. `aux` is a
float32 output of the same shape, and `index` holds integers from 0 to 3.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def tile(desc, row):
    return desc.load([tl.program_id(1), row, 0]).reshape(desc.block_shape[1], 64)


@triton.jit
def put(desc, value):
    desc.store([tl.program_id(1), tl.program_id(0) * 128, 0], value.to(desc.dtype).reshape(1, 128, 64))


@triton.jit
def start(Q):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)
    state = tl.full([128], NEG_INF, tl.float32), tl.zeros([128], tl.float32), tl.zeros([128, 64], tl.float32)
    return rows, tile(Q, tl.program_id(0) * 128), state


@triton.jit
def update(state, s, v):
    m, l, acc = state
    m_new = tl.maximum(m, tl.max(s, 1))
    m_safe = tl.where(m_new == NEG_INF, 0.0, m_new)
    p, alpha = tl.exp(s - m_safe[:, None]), tl.exp(m - m_safe)
    return m_new, l * alpha + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, acc * alpha[:, None])


@triton.jit
def step(state, query, K, V, j, n):
    s = tl.dot(query, tile(K, j).T) * 0.125
    return update(state, tl.where(j + tl.arange(0, 64)[None, :] < n, s, NEG_INF), tile(V, j))


@triton.jit
def result(state):
    return state[2] / tl.where(state[1] == 0, 1.0, state[1])[:, None]


def two_score_matmuls(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(0, n, 64):
        s = tl.dot(query, tile(V, j).T, tl.dot(query, tile(K, j).T))
        state = update(state, s * 0.1, tile(V, j))
    put(O, result(state))


def keys_are_values(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(0, n, 64):
        latent = tile(K, j)
        state = update(state, tl.dot(query, latent.T) * 0.125, latent)
    put(O, result(state))


def three_matmuls_in_a_chain(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    _, _, acc = state
    for j in range(0, n, 64):
        key, value = tile(K, j), tile(V, j)
        first = tl.sigmoid(tl.dot(query, key.T) * 0.125).to(key.dtype)
        acc = tl.dot(tl.sigmoid(tl.dot(first, value) * 0.25).to(key.dtype), key, acc)
    put(O, acc)


def two_accumulators(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    m, l, acc = state
    other = acc
    for j in range(0, n, 64):
        key = tile(K, j)
        s = tl.dot(query, key.T) * 0.125
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp(s - m_new[:, None]), tl.exp(m - m_new)
        l, m = l * alpha + tl.sum(p, 1), m_new
        acc = acc * alpha[:, None] + tl.dot(p.to(key.dtype), tile(V, j))
        other = other * alpha[:, None] + tl.dot(p.to(key.dtype), key)
    put(O, (acc - other) / l[:, None])


def two_passes(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    m, l, acc = state
    for j in range(0, n, 64):
        s = tl.dot(query, tile(K, j).T) * 0.125
        m_new = tl.maximum(m, tl.max(s, 1))
        l, m = l * tl.exp(m - m_new) + tl.sum(tl.exp(s - m_new[:, None]), 1), m_new
    for j in range(0, n, 64):
        p = tl.exp(tl.dot(query, tile(K, j).T) * 0.125 - (m + tl.log(l))[:, None])
        acc = tl.dot(p.to(query.dtype), tile(V, j), acc)
    put(O, acc)


def bounds_from_memory(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    ends = index + tl.program_id(0) + 2 * tl.program_id(1)
    for j in range(64 * tl.load(ends), 64 * tl.load(ends + 1), 64):  # often no steps at all
        state = step(state, query, K, V, j, n)
    put(O, result(state))


def block_list(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for i in range(tl.load(index + tl.program_id(0)) + 2):
        state = step(state, query, K, V, 64 * tl.load(index + i + tl.program_id(1)), n)
    put(O, result(state))


def nested_loops(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for outer in range(0, n, 128):
        for j in range(outer, outer + 64 * tl.load(index + outer // 128), 64):
            state = step(state, query, K, V, j, n)
    put(O, result(state))


def unrolled(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in tl.static_range(3):
        state = step(state, query, K, V, 64 * j, n)
    put(O, result(state))


def branch_around_a_step(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(0, n, 64):
        if tl.load(index + j // 64 + tl.program_id(0)) != 1:
            state = step(state, query, K, V, j, n)
    put(O, result(state))


def branch_on_scores(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    for j in range(0, tl.program_id(0) * 128 + 128, 64):
        s = tl.dot(query, tile(K, j).T) * 0.125
        if j >= tl.program_id(0) * 128:
            s = tl.where(rows[:, None] >= j + tl.arange(0, 64)[None, :], s, NEG_INF)
        state = update(state, s, tile(V, j))
    put(O, result(state))


def branch_on_data(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(0, n, 64):
        s = tl.dot(query, tile(K, j).T) * 0.125
        if tl.max(s) > 3.9:
            state = update(state, s, tile(V, j))
    put(O, result(state))


def counting_while(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    j = 0
    while j < n:
        state = step(state, query, K, V, j, n)
        j += 64
    put(O, result(state) + j * 0.001)


def skipping_while(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    j = 0
    while j < n:
        state = step(state, query, K, V, j, n)
        j += 64 + 64 * tl.load(index + j // 64)
    put(O, result(state))


def while_on_data(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    j = 0
    while (j < n) & (tl.min(state[0]) < 1.5):
        state = step(state, query, K, V, j, n)
        j += 64
    put(O, result(state))


def backwards(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(n // 64 * 64, -1, -64):
        state = step(state, query, K, V, j, n)
    put(O, result(state))


def early_returns(Q, K, V, O, q, k, v, o, aux, index, n):
    if tl.program_id(0) + tl.program_id(1) == 1:
        return
    _, query, state = start(Q)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        put(O, state[2])
        return
    for j in range(0, n, 64):
        state = step(state, query, K, V, j, n)
    put(O, result(state))


def block_pointers(Q, K, V, O, q, k, v, o, aux, index, n):
    base, row = tl.program_id(1) * n * 64, tl.program_id(0) * 128
    query = tl.load(
        tl.make_block_ptr(q + base, (n, 64), (64, 1), (row, 0), (128, 64), (1, 0)),
        boundary_check=(0,),
        padding_option="zero",
    )
    keys = tl.make_block_ptr(k + base, (64, n), (1, 64), (0, 0), (64, 64), (0, 1))
    values = tl.make_block_ptr(v + base, (n, 64), (64, 1), (0, 0), (64, 64), (1, 0))
    _, _, state = start(Q)
    query = (query * 0.125).to(query.dtype)
    for _ in range(0, n, 64):
        s = tl.dot(query, tl.load(keys, boundary_check=(1,), padding_option="zero"))
        state = update(state, s, tl.load(values, boundary_check=(0,), padding_option="zero"))
        keys, values = tl.advance(keys, (0, 64)), tl.advance(values, (64, 0))
    out = tl.make_block_ptr(o + base, (n, 64), (64, 1), (row, 0), (128, 64), (1, 0))
    tl.store(out, result(state).to(query.dtype), boundary_check=(0,))


def paged_keys(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(0, n, 64):
        cols = j + tl.arange(0, 64)
        slots = tl.load(index + cols // 16, mask=cols < n, other=0) * 16 + cols % 16
        offsets = slots[:, None] * 64 + tl.arange(0, 64)[None, :]
        state = update(state, tl.dot(query, tl.load(k + offsets).T) * 0.125, tl.load(v + offsets))
    put(O, result(state))


def misaligned_pointers(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(0, 128, 64):
        offsets = (j + tl.arange(0, 64))[:, None] * 65 + tl.arange(0, 64)[None, :] + 1
        state = update(state, tl.dot(query, tl.load(k + offsets).T) * 0.125, tl.load(v + offsets))
    put(O, result(state))


def ragged_descriptors(Q, K, V, O, q, k, v, o, aux, index, n):
    base, length = tl.program_id(1) * n * 64, n - 30 * tl.load(index + tl.program_id(1))
    keys = tl.make_tensor_descriptor(k + base, [length, 64], [64, 1], [64, 64])
    values = tl.make_tensor_descriptor(v + base, [length, 64], [64, 1], [64, 64])
    _, query, state = start(Q)
    for j in range(0, length, 64):
        state = update(state, tl.dot(query, keys.load([j, 0]).T) * 0.125, values.load([j, 0]))
    out = tl.make_tensor_descriptor(o + base, [length, 64], [64, 1], [128, 64])
    out.store([tl.program_id(0) * 128, 0], result(state).to(query.dtype))


def strided_descriptors(Q, K, V, O, q, k, v, o, aux, index, n):
    stride = 64 * (1 + tl.program_id(1))
    keys = tl.make_tensor_descriptor(k, [n, 64], [stride, 1], [64, 64])
    _, query, state = start(Q)
    for j in range(0, n, 64):
        state = update(state, tl.dot(query, keys.load([j, 0]).T) * 0.125, tile(V, j))
    put(O, result(state))


def chosen_descriptor(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(0, n, 64):
        keys = V
        if tl.program_id(1) == 0:
            keys = K
        state = step(state, query, keys, V, j, n)
    put(O, result(state))


def computed_operands(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(0, n, 64):
        key = tile(K, j).to(tl.float32)
        key = (key * tl.rsqrt(tl.sum(key * key, 1) + 1e-6)[:, None]).to(query.dtype)
        state = update(state, tl.dot(query, key.T), tile(V, j) * 2)
    put(O, result(state))


def loaded_masks(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    document = tl.load(index + rows // 8, mask=rows < n, other=0)
    for j in range(0, n, 64):
        cols = j + tl.arange(0, 64)
        same = document[:, None] == tl.load(index + cols // 8, mask=cols < n, other=-1)[None, :]
        bias = tl.load(q + rows[:, None] % 32 * 256 + cols[None, :] % 256, mask=cols[None, :] < 192, other=-2.0)
        state = update(state, tl.where(same, tl.dot(query, tile(K, j).T) * 0.125 + bias, NEG_INF), tile(V, j))
    put(O, result(state))


def column_sums(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    _, _, acc = state
    for j in range(0, n, 64):
        p = tl.sigmoid(tl.dot(query, tile(K, j).T) * 0.125)
        tl.atomic_add(aux + tl.program_id(1) * n * 64 + j + tl.arange(0, 64), tl.sum(p, 0))
        acc = tl.dot(p.to(query.dtype), tile(V, j), acc)
    put(O, acc)


def thin_atomics(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    _, _, acc = state
    mine, keys = aux + tl.program_id(1) * n * 64, tl.arange(0, 64)[None, :]
    for j in range(0, n, 64):
        p = tl.sigmoid(tl.dot(query, tile(K, j).T) * 0.125)
        tl.atomic_add(mine + j + keys, tl.sum(p, 0, keep_dims=True), sem="relaxed")
        tl.atomic_add(mine + 1024 + rows[:, None], tl.sum(p, 1, keep_dims=True), sem="relaxed")
        acc = tl.dot(p.to(query.dtype), tile(V, j), acc)
    tl.atomic_add(mine + 2048 + tl.arange(0, 8)[:, None] * 64 + keys, 16.0, sem="relaxed")
    put(O, acc)


def stores_in_the_loop(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    for j in range(0, n, 64):
        s = tl.dot(query, tile(K, j).T) * 0.125
        tl.store(aux + (tl.program_id(1) * n + rows) * 64 + j // 64, tl.max(s, 1), mask=rows < n)
        state = update(state, s, tile(V, j))
    tl.atomic_max(aux + (tl.program_id(1) * n + rows) * 64 + 60, state[0], mask=rows < n)
    tl.atomic_add(aux + 63, 1.0)
    put(O, result(state))


def stick_breaking(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    _, left, acc = state
    for j in range(tl.program_id(0) * 128 + 64, -1, -64):
        keep = rows[:, None] > j + tl.arange(0, 64)[None, :]
        z = tl.dot(query, tile(K, j).T) * 0.125 - 3
        spent = tl.where(keep, -libdevice.log1p(tl.exp(z)), 0.0)
        p = tl.where(keep, tl.exp(z + tl.cumsum(spent, 1, reverse=True) + left[:, None]), 0.0)
        left += tl.sum(spent, 1)
        acc = tl.dot(p.to(query.dtype), tile(V, j), acc)
    put(O, acc)


def best_key(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    best, where, _ = state
    for j in range(0, n, 64):
        top, at = tl.max(tl.dot(query, tile(K, j).T), 1, return_indices=True)
        where, best = tl.where(top > best, (j + at).to(tl.float32), where), tl.maximum(best, top)
    tl.store(aux + (tl.program_id(1) * n + rows) * 64, where, mask=rows < n)


def library_calls(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    for j in range(0, n, 64):
        s = 5 * libdevice.tanh(tl.dot(query, tile(K, j).T) * 0.025)
        s += tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [s], tl.float32, True, 1)
        s += tl.rand(7, rows)[:, None] * tl.cos(tl.arange(0, 64).to(tl.float32))[None, :] + tl.clamp(
            tl.erf(s), -0.5, 0.5
        )
        state = update(state, s, tile(V, j))
    put(O, result(state))


def rotary_queries(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    even, odd = tl.split(query.to(tl.float32).reshape(128, 32, 2))
    cos, sin = tl.cos(rows * 0.01)[:, None], tl.sin(rows * 0.01)[:, None]
    query = tl.join(even * cos - odd * sin, even * sin + odd * cos).reshape(128, 64).to(query.dtype)
    for j in range(0, n, 64):
        state = step(state, query, K, V, j, n)
    put(O, result(state))


def linear_attention(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, _ = start(Q)
    memory = tl.zeros([64, 64], tl.float32)
    for j in range(0, tl.program_id(0) * 128, 64):
        memory = tl.dot(tile(K, j).T, tile(V, j), memory * 0.9)
    put(O, tl.dot(query, memory.to(query.dtype)))


def keys_as_rows(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    m, l, _ = state
    acc = tl.zeros([64, 128], tl.float32)
    for j in range(0, n, 64):
        s = tl.dot(tile(K, j), query.T) * 0.125
        m_new = tl.maximum(m, tl.max(s, 0))
        p, alpha = tl.exp(s - m_new[None, :]), tl.exp(m - m_new)
        l, m = l * alpha + tl.sum(p, 0), m_new
        acc = tl.dot(tile(V, j).T, p.to(query.dtype), acc * alpha[None, :])
    put(O, (acc / l[None, :]).T)


def adds_to_its_output(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    for j in range(0, n, 64):
        state = step(state, query, K, V, j, n)
    total = aux + (tl.program_id(1) * n + rows[:, None]) * 64 + tl.arange(0, 64)[None, :]
    tl.store(total, tl.load(total, mask=rows[:, None] < n) + result(state), mask=rows[:, None] < n)


def adds_through_a_descriptor(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    for j in range(0, n, 64):
        state = step(state, query, K, V, j, n)
    total = tl.make_tensor_descriptor(aux, [n, 64], [64, 1], [128, 64])
    total.atomic_add([tl.program_id(0) * 128, 0], result(state))


def several_tiles_a_program(Q, K, V, O, q, k, v, o, aux, index, n):
    for row in range(tl.program_id(0) * 128, n, tl.num_programs(0) * 128 - 128):
        _, _, state = start(Q)
        query = tile(Q, row)
        for j in range(0, row + 64, 64):
            state = step(state, query, K, V, j, n)
        O.store([tl.program_id(1), row, 0], result(state).to(query.dtype).reshape(1, 128, 64))


def bucketed_distances(Q, K, V, O, q, k, v, o, aux, index, n):
    rows, query, state = start(Q)
    for j in range(0, n, 64):
        distance = tl.abs(rows[:, None] - j - tl.arange(0, 64)[None, :])
        bucket = (distance.to(tl.float32) * 0.7 * 10.0).to(tl.int32)
        state = update(state, tl.dot(query, tile(K, j).T) * 0.125 + bucket % 2, tile(V, j))
    put(O, result(state))


def waits_on_an_atomic(Q, K, V, O, q, k, v, o, aux, index, n):
    _, query, state = start(Q)
    while tl.atomic_add(aux, 0.0) == 0:
        pass
    put(O, result(step(state, query, K, V, 0, n)))


KERNELS = {
    name: f for name, f in list(globals().items()) if getattr(f, "__code__", None) and f.__code__.co_argcount == 11
}
