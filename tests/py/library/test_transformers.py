"""The transformers backend gives eager attention's logits and greedy tokens."""

import copy

import pytest
import torch
from support.attention import qkv, references
from support.common import assert_close, slow_unless

import attncc
from attncc.cli.compare import max_error
from attncc.compat import huggingface_masks

transformers = pytest.importorskip("transformers")

TINY = dict(
    vocab_size=96,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    initializer_range=0.2,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**TINY),
    "gemma2": lambda: transformers.Gemma2Config(
        **TINY, sliding_window=8, attn_logit_softcapping=2.0, query_pre_attn_scalar=10
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(**TINY, sliding_window=8, num_local_experts=2, num_experts_per_tok=2),
    "gemma4": lambda: transformers.Gemma4TextConfig(
        **TINY,
        global_head_dim=512,
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"],
        vocab_size_per_layer_input=96,
        hidden_size_per_layer_input=16,
    ),
    "deepseek_v32": lambda: transformers.DeepseekV32Config(
        **TINY | dict(num_key_value_heads=4, head_dim=8),
        **dict(kv_lora_rank=16, q_lora_rank=32, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16),
        **dict(index_topk=12, index_head_dim=16, index_n_heads=4, first_k_dense_replace=2),
    ),
}


def three_ways(model, device):
    """The model on attncc in float16, and on eager attention in float16 and in float32."""
    attncc.register_transformers()
    models = []
    for name, dtype in (("attncc", torch.float16), ("eager", torch.float16), ("eager", torch.float32)):
        models.append(copy.deepcopy(model).half().to(device, dtype).eval())
        models[-1].set_attn_implementation(name)
        assert models[-1].config._attn_implementation == name
    return models


def tiny(config, device, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    return three_ways(kind.from_config(config), device)


def prompt(length, padding, device):
    tokens = torch.randint(2, 96, (2, length), generator=torch.Generator().manual_seed(0)).to(device)
    real = torch.arange(length, device=device) >= torch.tensor([[0], [padding]], device=device)
    return dict(input_ids=tokens * real, attention_mask=real.long())


@torch.no_grad()
def assert_like_eager(models, inputs, where=...):
    """The error against float32 is no more than twice that of eager attention in the same type."""
    ours, eager, exact = (model(**inputs)[0][where] for model in models)
    assert max_error(ours, exact) <= 2 * max_error(eager, exact)


def assert_same_tokens(models, inputs, count=4, **options):
    ours, _, exact = (model.generate(**inputs, max_new_tokens=count, do_sample=False, **options) for model in models)
    assert ours.tolist() == exact.tolist()


@pytest.mark.parametrize(
    ("name", "length"),
    [("llama", 150), ("gpt_oss", 20), ("gemma4", 80), ("deepseek_v32", 80)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in (("gemma2", 20), ("gemma2", 150), ("gpt_oss", 150))],
)
def test_a_left_padded_batch(name, length, device):
    models, inputs = tiny(CONFIGS[name](), device), prompt(length, 7, device)
    assert_like_eager(models, inputs, inputs["attention_mask"].bool())
    assert_same_tokens(models, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_static_cache(name, device):
    options = dict(cache_implementation="static", disable_compile=True)
    assert_same_tokens(tiny(CONFIGS[name](), device), prompt(20, 7, device), **options)


@pytest.mark.slow
def test_sequences_packed_by_their_positions(device):
    positions = torch.cat([torch.arange(n, device=device) for n in (50, 100)])[None]
    inputs = dict(input_ids=prompt(150, 0, device)["input_ids"][:1], position_ids=positions, use_cache=False)
    assert_like_eager(tiny(CONFIGS["llama"](), device), inputs)


@pytest.mark.slow
@torch.no_grad()
def test_sequences_packed_by_their_offsets(device):
    (ours, eager, exact), tokens = tiny(CONFIGS["llama"](), device), prompt(100, 0, device)["input_ids"][:1]
    offsets = torch.tensor([0, 30, 100], dtype=torch.int32, device=device)
    second = dict(input_ids=tokens[:, 30:], position_ids=torch.arange(30, 100, device=device)[None])
    actual = ours(tokens, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=False).logits[:, 30:]
    expected = exact(**second).logits
    assert max_error(actual, expected) <= 2 * max_error(eager(**second).logits, expected)


@pytest.mark.slow
def test_a_dense_mask(device):
    keep = torch.ones(20, 20, dtype=torch.bool, device=device).tril(3)
    mask = torch.where(keep, 0.0, -torch.inf).expand(2, 1, 20, 20).half()
    assert_like_eager(tiny(CONFIGS["llama"](), device), prompt(20, 0, device) | dict(attention_mask=mask))


@pytest.mark.slow
def test_an_encoder_and_decoder_with_position_biases(device):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    inputs = prompt(80, 7, device) | dict(decoder_input_ids=prompt(9, 0, device)["input_ids"])
    assert_like_eager(tiny(config, device, transformers.AutoModelForSeq2SeqLM), inputs)


@pytest.mark.slow
def test_a_compiled_model(device):
    models, inputs = tiny(CONFIGS["llama"](), device), prompt(150, 7, device)
    models[0] = torch.compile(models[0], fullgraph=True, backend="aot_eager")
    assert_like_eager(models, inputs, inputs["attention_mask"].bool())


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_gradients_of_a_left_padded_batch(name, device):
    inputs, gradients = prompt(150, 7, device), []
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) < 2, -100)
    for model in tiny(CONFIGS[name](), device):
        model(**inputs, labels=labels).loss.backward()
        learned = [x for key, x in model.named_parameters() if "attn" in key and "indexer" not in key]
        gradients.append(torch.cat([x.grad.flatten() for x in learned]))
    ours, eager, exact = gradients
    assert max_error(ours, exact) <= 2 * max_error(eager, exact)


@pytest.mark.slow
def test_a_pretrained_model(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        models = three_ways(transformers.AutoModelForCausalLM.from_pretrained(name), device)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    texts = ["The capital of France is", "Count with me: " + " ".join(map(str, range(1, 30)))]
    inputs = tokenizer(texts, return_tensors="pt", padding=True).to(device)
    assert_like_eager(models, inputs, inputs["attention_mask"].bool())
    assert_same_tokens(models, inputs, 8)


@pytest.mark.parametrize("name", ["head_mask", "output_attentions", "block_indices", "cache"])
def test_what_is_not_supported_raises(name):
    attncc.register_transformers()
    x = torch.zeros(1, 2, 4, 16, dtype=torch.float16)
    with pytest.raises(attncc.LaunchError, match=f"does not support `{name}`"):
        transformers.AttentionInterface()["attncc"](torch.nn.Module(), x, x, x, None, **{name: 0.5})


SMALL = dict(vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=4, intermediate_size=64)


def run_on_attncc(name, kind, device="cpu", **options):
    attncc.register_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **options)
    return kind.from_config(config, attn_implementation="attncc").to(device, torch.bfloat16)


@pytest.mark.parametrize("name", slow_unless(["longformer"], ["bloom", "longformer", "mpnet", "xglm"]))
def test_a_model_with_attention_of_its_own_is_refused_by_name(name):
    with pytest.raises(attncc.LaunchError, match=f"(?s)`{name}` models have attention of their own.*eager"):
        run_on_attncc(name, transformers.AutoModel, **SMALL)(**prompt(16, 3, "cpu"))


@pytest.mark.slow
def test_a_layer_that_reads_the_mask_gets_that_of_eager_attention(device):
    inputs = prompt(20, 7, device)
    assert_like_eager(tiny(transformers.DogeConfig(**TINY), device), inputs, inputs["attention_mask"].bool())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_models_train_with_their_default_dropout(name, device):
    sizes = dict(vocab_size=96, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4) if name == "t5" else SMALL
    model, inputs = run_on_attncc(name, transformers.AutoModel, device, **sizes).train(), prompt(70, 7, device)
    inputs |= dict(decoder_input_ids=inputs["input_ids"]) if name == "t5" else {}
    for module in model.modules():  # leaves only attention's
        if isinstance(module, torch.nn.Dropout):
            module.forward = lambda x: x

    def output(seed):
        torch.manual_seed(seed)
        return model(**inputs)[0]

    assert torch.equal(output(1), output(1))
    assert not torch.equal(output(1), output(2))
    output(1).square().sum().backward()
    assert all(x.grad.isfinite().all() for x in model.parameters() if x.grad is not None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_batched_generation_with_a_paged_cache(name, device):
    pytest.importorskip("transformers", "5.27")
    ours, _, exact = tiny(CONFIGS[name](), device)
    prompts = [prompt(length, 0, "cpu")["input_ids"][1].tolist() for length in (3, 40, 17)]
    options = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(page_size=16, num_blocks=32, max_batch_tokens=32)
    results = ours.generate_batch(prompts, options, continuous_batching_config=batching, progress_bar=False)
    assert ours.config._attn_implementation == "attncc"
    expected = [exact.generate(torch.tensor([x], device=device), options)[0, len(x) :].tolist() for x in prompts]
    assert [x.generated_tokens for x in results.values()] == expected


def test_one_row_of_padding_serves_a_whole_batch(device):
    models, inputs = tiny(CONFIGS["llama"](), device), prompt(40, 7, device)
    inputs["attention_mask"] = inputs["attention_mask"][1:]
    repeated = inputs | dict(attention_mask=inputs["attention_mask"].repeat(2, 1))
    assert torch.equal(models[0](**inputs)[0], models[0](**repeated)[0])
    with pytest.raises(attncc.LaunchError, match="one row, or one for each of 2"):
        models[0](**inputs | dict(attention_mask=inputs["attention_mask"].expand(3, -1)))


def model_mask(q_length, kv_length, device="cpu", **options):
    """As a model asks for it."""
    attncc.register_transformers()
    options = dict(mask_function=transformers.masking_utils.causal_mask_function, device=device) | options
    return transformers.AttentionMaskInterface()["attncc"](2, q_length, kv_length, **options)


def layer(mask, q, k, v):
    return transformers.AttentionInterface()["attncc"](torch.nn.Module(), q, k, v, mask)[0].transpose(1, 2)


@pytest.mark.parametrize(
    ("q_offset", "kv_offset", "columns", "hidden", "is_band"),
    [
        (37, 0, None, 0, True),
        (37, 0, 40, 0, True),
        (10, 0, None, 0, True),
        (42, 5, 45, 0, True),
        (37, 0, 40, 1, False),
        (37, 0, 39, 0, False),
    ],
)
def test_a_mask_that_is_only_causal_becomes_a_band(q_offset, kv_offset, columns, hidden, is_band, device):
    padding = columns and (torch.arange(columns, device=device) >= hidden).expand(2, -1)
    mask = model_mask(3, 40, q_offset=q_offset, kv_offset=kv_offset, attention_mask=padding, device=device)
    assert (mask.diagonal is not None) == is_band

    def kept(b, h, i, j):
        position = j + kv_offset
        return (position <= i + q_offset) & (position >= hidden) & (position < (columns or 100))

    inputs = qkv(3, 40, device, batch=2)
    exact, _, eager = references(*inputs, mask_mod=kept)
    assert_close(layer(mask, *inputs), exact, eager=eager)


def test_float32_queries_and_keys_take_the_type_of_the_values(device):
    q, k, v = qkv(3, 40, device, batch=2)
    mask = model_mask(3, 40, q_offset=37, device=device)
    assert torch.equal(layer(mask, q.float(), k.float(), v), layer(mask, q, k, v))


@pytest.mark.gpu
def test_a_mask_follows_a_layer_to_its_device():
    padding, inputs = torch.arange(40).expand(2, -1) >= 5, qkv(3, 40, "cuda", batch=2)
    masks = [model_mask(3, 40, q_offset=37, attention_mask=padding.to(x), device=x) for x in ("cpu", "cuda:0")]
    assert torch.equal(*(layer(mask, *inputs) for mask in masks))


def test_layers_share_one_run_of_the_mask_function(device):
    runs = []
    mask = model_mask(3, 40, mask_function=lambda b, h, i, j: runs.append(None) or j <= i, device=device)
    for _ in range(2):
        layer(mask, *qkv(3, 40, device, batch=2))
    assert len(runs) == 1


def test_a_large_mask_is_searched_once_for_all_layers(device, monkeypatch):
    inputs = prompt(150, 7, device)
    assert not isinstance(
        model_mask(150, 150, attention_mask=inputs["attention_mask"], device=device).mask_mod, attncc.LiveTiles
    )
    monkeypatch.setattr(huggingface_masks, "_SMALL_MASK", 150 * 150)
    assert isinstance(
        model_mask(150, 150, attention_mask=inputs["attention_mask"], device=device).mask_mod, attncc.LiveTiles
    )
    assert_like_eager(tiny(CONFIGS["llama"](), device), inputs, inputs["attention_mask"].bool())
