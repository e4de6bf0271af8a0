"""The search for live tiles, and the masks that read rows and columns of tensors."""

import pytest
import torch
from library_support import check, poisoned, qkv

import attncc
from attncc.library.request import BLOCK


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
    cut_counts, cut, whole_counts, whole = (x[0, 0].tolist() for x in tiles.lists)
    for row, rows in enumerate(mask.split(BLOCK)):
        pieces = list(enumerate(rows.split(BLOCK, 1)))
        assert whole[row][: whole_counts[row]] == [index for index, x in pieces if x.all()]
        assert cut[row][: cut_counts[row]] == [index for index, x in pieces if x.any() and not x.all()]


def test_vectors_of_every_width_under_a_window(device):
    positions = torch.arange(700, device=device)
    present, owner, weight = positions % 97 != 5, positions // 300, (positions % 211).to(torch.bfloat16)

    def mask_mod(b, h, i, j):
        return present[j] & (owner[i + 400] == owner[j]) & (weight[j] < 200)

    check(*qkv(300, 700, device=device, heads=1), window=280, mask_mod=mask_mod)
