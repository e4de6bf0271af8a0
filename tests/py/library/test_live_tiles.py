"""The search for live tiles, and the masks that read rows and columns of tensors."""

from unittest import mock

import pytest
import torch
from support.attention import assert_attention, check, poisoned, qkv, references
from support.common import slow_unless

import attncc
from attncc.library.api import make_request
from attncc.library.kernels.arguments import WHOLE
from attncc.library.planning.request import BLOCK, Inputs
from attncc.library.running import searches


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
    counts, entries, *_ = (x[0, 0].tolist() for x in tiles.lists)
    for row, rows in enumerate(mask.split(BLOCK)):
        live = [index | WHOLE.value * bool(x.all()) for index, x in enumerate(rows.split(BLOCK, 1)) if x.any()]
        assert entries[row][: counts[row]] == live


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
