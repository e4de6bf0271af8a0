"""Every mask and score mod of the attn-gym package, unchanged, against FlexAttention."""

import pytest
import torch
from support.attention import assert_attention, evaluated, qkv
from support.common import randn
from torch.nn.attention import flex_attention as flex

import attncc

masks, mods = pytest.importorskip("attn_gym.masks"), pytest.importorskip("attn_gym.mods")

from attn_gym.masks import batchify, natten, sta, svg, vsa  # noqa: E402
from attn_gym.masks.flamingo import generate_vision_cross_attention_mask_mod  # noqa: E402
from attn_gym.mods import graphormer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

L = 256


def offsets(device):
    return torch.tensor([0, 100, 130, 131, L], device=device)


def below(limit, *shape, device):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(0)).to(device)


def floats(*shape, device):
    return randn(*shape, device=device, dtype=torch.float32)


MASKS = {
    "causal": lambda d: masks.causal_mask,
    "sliding window": lambda d: masks.generate_sliding_window(40),
    "dilated window": lambda d: masks.generate_dilated_sliding_window(40, 3),
    "global window": lambda d: masks.generate_global_sliding_window(20, below(50, L, device=d) == 0),
    "prefix": lambda d: masks.generate_prefix_lm_mask(150),
    "documents": lambda d: masks.generate_doc_mask_mod(masks.causal_mask, offsets(d)),
    "packed documents": lambda d: masks.generate_packed_causal_doc_mask_mod(offsets(d)),
    "shared prefix": lambda d: masks.generate_shared_prefix_mask_mod(offsets(d), torch.tensor([0, 0, 2, 0], device=d)),
    "batchify": lambda d: batchify.batchify_mask_mod(masks.causal_mask, 100),
    "block diffusion": lambda d: masks.generate_block_diffusion_mask(L // 2, 16),
    "flamingo": lambda d: generate_vision_cross_attention_mask_mod(
        torch.tensor([[0, 90], [70, 200]], device=d), L // 2
    ),
    "jetspec tree": lambda d: masks.generate_jetspec_tree_causal_mask_mod(30, below(2, L, L, device=d)),
    "jetspec training": lambda d: masks.generate_jetspec_training_mask_mod(30, 16),
    "natten": lambda d: natten.generate_natten(16, 16, 5, 3),
    "tiled natten": lambda d: natten.generate_tiled_natten(16, 16, 5, 3, 4, 4),
    "morton natten": lambda d: natten.generate_morton_natten(16, 16, 5, 3),
    "sta 2d": lambda d: sta.generate_sta_mask_mod_2d((12, 20), (4, 12), (4, 4), 10),
    "sta 3d": lambda d: sta.generate_sta_mask_mod_3d((4, 6, 10), (2, 2, 6), (2, 2, 2), 10),
    "svg spatial": lambda d: svg.generate_spatial_head_mask_mod(16, 4, 60, 1, True, 16),
    "svg temporal": lambda d: svg.generate_temporal_head_mask_mod(16, 4, 60, 1),
    "vsa": lambda d: vsa.generate_vsa_mask_mod(below(8, 1, 2, 8, 3, device=d), 32, below(32, 8, device=d) + 1),
    "vsa padding": lambda d: vsa.generate_vsa_padding_mask_mod(below(32, 8, device=d) + 1, 32),
}

SCORES = {
    "alibi": lambda d: mods.generate_alibi_bias(8),
    "softcap": lambda d: mods.generate_tanh_softcap(2),
    "approximate softcap": lambda d: mods.generate_tanh_softcap(2, approx=True),
    "activation": lambda d: mods.generate_activation_score_mod(),
    "sandwich": lambda d: mods.generate_sandwich_bias(2, L, 16, d),
    "graphormer spatial": lambda d: graphormer.generate_graphormer_spatial_bias(
        floats(2, 6, device=d), below(6, 1, L, L, device=d)
    ),
    "graphormer edges": lambda d: graphormer.generate_graphormer_edge_bias(
        floats(2, 3, 5, device=d), below(5, 1, L, L, 3, device=d), below(4, 1, L, L, device=d)
    ),
    "latent rope": lambda d: mods.generate_mla_rope_score_mod(
        floats(1, 2, L, 8, device=d), floats(1, 1, L, 8, device=d), 2, 0.1
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_keeps_the_same_scores(name, device):
    mask_mod = MASKS[name](device)
    actual, _ = evaluated(lambda score, *indices: mask_mod(*indices), device, L, compare=False)
    assert torch.equal(actual.bool(), flex.create_mask(mask_mod, 1, 2, L, L, device))


@pytest.mark.parametrize("name", SCORES)
def test_a_score_mod_gives_the_same_scores(name, device):
    actual, expected = evaluated(SCORES[name](device), device)
    torch.testing.assert_close(actual, expected.float())


def assert_like_flex(results, inputs, score_mod, block_mask):
    out, aux = flex.flex_attention(
        *(x.float() for x in inputs), score_mod, block_mask, return_aux=flex.AuxRequest(lse=True)
    )
    assert_attention(results, (out, aux.lse, flex.flex_attention(*inputs, score_mod, block_mask)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MASKS, *SCORES])
def test_attention_matches_flex_attention(name, device):
    score_mod, mask_mod = (kind[name](device) if name in kind else None for kind in (SCORES, MASKS))
    inputs, block_mask = qkv(L, device=device), mask_mod and flex.create_block_mask(mask_mod, 1, 2, L, L, device)
    results = attncc.attention(*inputs, score_mod=score_mod, mask_mod=mask_mod, return_lse=True)
    assert_like_flex(results, inputs, score_mod, block_mask)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [32, 128])
def test_a_block_mask_that_is_built_directly(tile, device):
    tiles, inputs = L // tile, qkv(L, device=device)
    chosen, sizes = below(tiles, 1, 2, tiles, 1, device=device), tile - below(2, tiles, device=device) * 5
    block_mask = vsa.create_vsa_block_mask(chosen, tile, tiles, sizes)
    same = flex.create_block_mask(vsa.generate_vsa_mask_mod(chosen, tile, sizes), 1, 2, L, L, device)
    assert_like_flex(attncc.compat.flex_attention(*inputs, block_mask=block_mask, return_lse=True), inputs, None, same)
