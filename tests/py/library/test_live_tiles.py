"""The search for live tiles, and the masks that read rows and columns of tensors."""

from unittest import mock

import pytest
import torch
from support.attention import assert_attention, check, poisoned, qkv, references
from support.common import slow_unless

import attncc
from attncc.library.api import make_request
from attncc.library.kernels.arguments import WHOLE
from attncc.library.planning import tables
from attncc.library.planning.request import BLOCK, Inputs
from attncc.library.running import searches


def assert_lists(tiles, mask):
    counts, entries = (x[0, 0].tolist() for x in tiles.lists[:2])
    for row, rows in enumerate(mask.split(BLOCK)):
        live = [index | WHOLE.value * bool(x.all()) for index, x in enumerate(rows.split(BLOCK, 1)) if x.any()]
        assert entries[row][: counts[row]] == live


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (131, 35 * BLOCK + 5), (BLOCK, 16 * BLOCK)])
def test_the_lists_are_those_of_the_whole_mask(q_len, kv_len, device):
    """Each block is empty or whole, and then some single scores are flipped."""
    generator, blocks = torch.Generator().manual_seed(kv_len), (-(-q_len // BLOCK), -(-kv_len // BLOCK))
    coarse = torch.rand(blocks, generator=generator) < 0.5
    mask = coarse.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:q_len, :kv_len].clone()
    mask ^= torch.rand(mask.shape, generator=generator) < 0.5 / BLOCK**2
    mask[-1, -1] ^= True
    held = mask.to(device)
    with poisoned():
        tiles = attncc.live_tiles(lambda b, h, i, j: held[i, j], 1, 1, q_len, kv_len, device)
    assert_lists(tiles, mask)


def spread(x):
    return x & 1 | x >> 1 & 2 | x >> 2 & 4 | x >> 3 & 8 | x >> 4 & 16


SPANNED = {
    "differences": lambda t: lambda b, h, i, j: ((i - j).abs() < 140) | (2 * j - i > 900) & (-(j // 3) + i != 50),
    "choices": lambda t: lambda b, h, i, j: torch.where(i > j + 9, i - j, torch.maximum(j - 2 * i, j - 400)) >= 200,
    "negations": lambda t: lambda b, h, i, j: ~((i // 256 == j // 256) | ((i - j) >> 2 <= -70)) ^ (j >= 640),
    "wrapping": lambda t: lambda b, h, i, j: ((i - j).to(torch.int8) >= -128) & (t[i] * 2**62 + t[j] * 2**62 >= 0),
    "table of blocks": lambda t: lambda b, h, i, j: t[i // 256 * 290 + j // 192 * 97] == 1,
    "floats": lambda t: lambda b, h, i, j: (t[i].float() / t[j] < 1.5) & (i.float() - j < 300.5),
    "bits": lambda t: lambda b, h, i, j: (spread(i) - spread(j)).abs() <= 2,
}


@pytest.mark.parametrize("name", SPANNED)
def test_blocks_that_are_judged_by_their_span_are_listed_exactly(name, device):
    positions = torch.arange(900, device=device)
    mask_mod = SPANNED[name](torch.arange(1500, device=device) // 256 % 3)
    with poisoned():
        tiles = attncc.live_tiles(mask_mod, 1, 1, 700, 900, device)
    assert_lists(tiles, mask_mod(0, 0, positions[:700, None], positions))


@pytest.mark.parametrize("dim", slow_unless([64], [64, 256]))
def test_blocks_that_have_lost_their_bits_are_still_masked(dim, any_device):
    """A mask that depends on the head keeps the bits of four blocks. Here each of nine is cut, whole or empty."""
    kinds = torch.tensor([[1, 1, 1, 2, 1, 1, 0, 1, 0], [2, 1, 0, 1, 1, 1, 1, 2, 1]], device=any_device)

    def mask_mod(b, h, i, j):
        return (kinds[h, j // BLOCK] == 2) | (kinds[h, j // BLOCK] == 1) & ((i * 7 + j * j) % 11 < 4)

    check(*qkv(150, 9 * BLOCK - 3, device=any_device, dim=dim), mask_mod=mask_mod)


@pytest.mark.parametrize(("heads", "keeps_bits"), [(1, False), (2, True)])
def test_a_search_keeps_no_bits_that_would_outweigh_the_output(heads, keeps_bits, any_device):
    owner = torch.arange(9 * BLOCK, device=any_device) % 700 // 90
    with mock.patch.object(tables.Search, "__call__", autospec=True, side_effect=tables.Search.__call__) as search:
        check(*qkv(150, 9 * BLOCK, device=any_device, heads=heads), mask_mod=lambda b, h, i, j: owner[i] == owner[j])
    assert {call.args[0].lists.bits_width > 0 for call in search.call_args_list} == {keeps_bits}


@pytest.mark.parametrize(("heads", "keys_of"), [(1, spread), (4, lambda x: x % 384 // 12)], ids=["bits", "remainder"])
def test_index_arithmetic_is_searched_where_that_pays(heads, keys_of, device):
    with mock.patch.object(tables.Search, "__call__", autospec=True, side_effect=tables.Search.__call__) as search:
        check(*qkv(200, 900, device=device, heads=heads), mask_mod=lambda b, h, i, j: (keys_of(j) - i // 16).abs() < 3)
    assert search.called


def test_vectors_of_every_width_under_a_window(device):
    positions = torch.arange(700, device=device)
    present, owner, weight = positions % 97 != 5, positions // 300, (positions % 211).to(torch.bfloat16)

    def mask_mod(b, h, i, j):
        return present[j] & (owner[i + 400] == owner[j]) & (weight[j] < 200)

    check(*qkv(300, 700, device=device, heads=1), window=280, mask_mod=mask_mod)


def documents(owner):
    return lambda b, h, i, j: (owner[b, i] == owner[b, j]) & (i >= j)


def owners(size, device):
    return (torch.arange(600, device=device) // size).repeat(2, 1)


def assert_follows(attend, q, k, v, mask_mod):
    assert_attention(attend(q, k, v), references(q, k, v, mask_mod=mask_mod))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_change_to_a_tensor_is_searched_once(compiled, device):
    inputs, owner = qkv(600, device=device, batch=2, heads=1), owners(150, device)
    tiles = attncc.live_tiles(documents(owner), 2, 1, 600, 600, device)

    def attend(*inputs):
        return attncc.attention(*inputs, mask_mod=tiles, return_lse=True)

    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    for _ in range(2):
        assert_follows(attend, *inputs, documents(owner))
        counts = searches._searched[tiles.lists[0]].lists.cut_counts
        counts[0, 0, -1] = 0  # which a search would mend
        assert not attend(*inputs)[0][0, 0, -1].any()
        owner.data[1] //= 3


VIEWS = {
    "bool": lambda x: x > 0,
    "transposed": lambda x: x.double().T.contiguous().T,
    "strided": lambda x: x.bfloat16().repeat_interleave(2, 1).repeat(1, 2)[:, :400:2],
    "expanded": lambda x: x.to(torch.int8)[:1].expand(2, -1),
}


@pytest.mark.parametrize("view", slow_unless(["strided"], VIEWS))
def test_any_write_to_any_element_is_noticed(view, device):
    """Swapping two elements keeps their sum, and `.data` hides the write from PyTorch."""
    present = VIEWS[view](torch.zeros(2, 200, device=device))
    storage, flag = present.data[:1] if view == "expanded" else present.data, torch.tensor(True)
    tiles = attncc.live_tiles(lambda b, h, i, j: (present[b, j] != 0) & flag, 2, 1, 1, 200, device)

    def listed():
        request = make_request(Inputs(*qkv(1, 200, device=device, batch=2)), (None, None), None, None, None, tiles)
        counts, entries, *_ = (x[-1, 0, 0].tolist() for x in searches.current_lists(request))
        return entries[:counts]

    assert listed() == []
    storage[-1, -1] = 1
    assert listed() == [1]
    storage[-1, -1], storage[-1, 0] = 0, 1
    assert listed() == [0]
    flag.numpy()[...] = False
    assert listed() == []


def test_a_changed_closure_and_an_inference_tensor_are_followed(device):
    inputs, owner = qkv(600, device=device, batch=2, heads=1), owners(150, device)

    def mask_mod(b, h, i, j):
        return (owner[b, i] == owner[b, j]) & (i >= j)

    def attend(*inputs):
        return attncc.attention(*inputs, mask_mod=tiles, return_lse=True)

    tiles = attncc.live_tiles(mask_mod, 2, 1, 600, 600, device)
    owner = owners(400, device)
    assert_follows(attend, *inputs, mask_mod)
    with torch.inference_mode():
        owner = owners(150, device)
        tiles = attncc.live_tiles(mask_mod, 2, 1, 600, 600, device)
        owner.zero_()
        assert_follows(attend, *inputs, mask_mod)


@pytest.mark.gpu
@pytest.mark.parametrize("searched_inside", [False, True])
def test_a_graph_follows_the_tensors_of_its_live_tiles(searched_inside):
    inputs, owner = qkv(600, device="cuda", batch=2), owners(150, "cuda")
    tiles = attncc.live_tiles(documents(owner), 2, 2, 600, 600, "cuda")
    attncc.attention(*inputs, mask_mod=tiles)
    with mock.patch.object(searches, "_search", wraps=searches._search) as search:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tiles = attncc.live_tiles(documents(owner), 2, 2, 600, 600, "cuda") if searched_inside else tiles
            results = attncc.attention(*inputs, mask_mod=tiles, return_lse=True)
        assert search.call_count == 1
    owner //= 3
    graph.replay()
    assert_follows(lambda *_: results, *inputs, documents(owner))
