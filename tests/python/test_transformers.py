"""attn_implementation="treadle" against eager attention, in tiny models with random weights."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import pytest
import torch
import transformers
from transformers import masking_utils

import treadle
import treadle.transformers
from harness import device

# The first test of each kind imports a model's code, and on a GPU compiles its kernels.
pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(180, method="thread")]

DTYPE = torch.bfloat16 if device.NAME == "cuda" else torch.float32
BATCH, LENGTH, LAYERS, WINDOW, VOCABULARY = 3, 20, 2, 6, 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    # Large enough that attention is far from uniform.
    "initializer_range": 0.15,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 64}
# Every expert is used, so that rounding cannot change the choice.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": WINDOW},
    "gemma2": DECODER | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0},
    "gpt_oss": DECODER | EXPERTS | {"sliding_window": WINDOW},
    "bert": SIZES | NO_DROPOUT,
    "modernbert": SIZES | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "t5": SIZES | {"d_kv": 16, "d_ff": 64, "num_decoder_layers": LAYERS, "dropout_rate": 0.0},
}
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss"]
HEADS = dict.fromkeys(DECODERS, "CausalLM") | {"t5": "Seq2SeqLM"}


def tensor(values: Any) -> torch.Tensor:
    return torch.as_tensor(values, device=device.MEMORY)


def keep_rows(*rows: str) -> torch.Tensor:
    return tensor([[mark == "x" for mark in row] for row in rows]).long()


TOKENS = torch.randint(3, VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
PADDINGS = {
    "unpadded": ["x" * 20] * 3,
    "right": ["x" * 20, "x" * 13 + "." * 7, "x" + "." * 19],
    "left": ["." * 5 + "x" * 15, "x" * 20, "." * 19 + "x"],
    "both_sides": ["..." + "x" * 12 + ".....", "x" * 9 + "." * 11, "." * 8 + "x" * 12],
    "holes": ["xxxx..xxxxxxx.xxxxxx", "..xxxxx........xxx..", "x" * 20],
}
POSITIONS = [[*range(7), 0, *range(12)], [*range(20)], [*range(11), *range(9)]]
OFFSETS = [0, 7, 8, 20, 40, 51, 60]


@cache
def weights(name: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    factory = getattr(transformers, "AutoModelFor" + HEADS.get(name, "MaskedLM"))
    return factory.from_config(config, attn_implementation="eager").to(DTYPE)


def build(name: str, attention: str, dtype: torch.dtype = DTYPE, **changes: Any) -> Any:
    config = copy.deepcopy(weights(name).config)
    config.update(changes)
    config._attn_implementation = attention
    model = type(weights(name))(config)
    model.load_state_dict(weights(name).state_dict())
    return model.to(device.MEMORY, dtype).train()


@contextmanager
def expect_calls(forward: int, backward: int = 0) -> Iterator[None]:
    before = Counter(treadle.engine_calls())
    yield
    expected = {
        ("attention", device.ENGINE): forward,
        ("attention_backward", device.ENGINE): backward,
    }
    made = Counter(treadle.engine_calls()) - before
    # Which of a GPU's two forward engines runs depends on the number of queries.
    decoded = made.pop(("attention", device.DECODE_ENGINE), 0)
    assert made + Counter({("attention", device.ENGINE): decoded}) == +Counter(expected)


@pytest.fixture
def requests(monkeypatch: pytest.MonkeyPatch) -> list[dict[str, Any]]:
    """The options of each call that reaches `treadle.attention`."""
    seen = []

    def record(*arrays: torch.Tensor, **options: Any) -> Any:
        seen.append(options)
        return treadle.attention(*arrays, **options)

    monkeypatch.setattr(treadle.transformers, "attention", record)
    return seen


def differentiate(model: Any, rows: Any = ..., **inputs: Any) -> dict[str, torch.Tensor]:
    """Returns the logits at `rows`, and the gradients of a loss on them."""
    logits = model(tensor(TOKENS), **inputs).logits[rows].float()
    direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    (logits * tensor(direction)).sum().backward()
    # Softmax ignores a bias on all keys, so that gradient is only rounding error.
    gradients = {name: p.grad for name, p in model.named_parameters() if "key.bias" not in name}
    return {"logits": logits.detach(), **gradients}


def assert_matches_eager(
    name: str, actual: dict[str, torch.Tensor], run: Callable[[Any], dict[str, torch.Tensor]]
) -> None:
    """Bounds each row's error against float32. In bfloat16, eager's own error sets the bound."""
    exact = run(build(name, "eager", torch.float32))
    rounded = exact if torch.float32 == DTYPE else run(build(name, "eager"))
    for key, expected in exact.items():
        error, eager_error, size = (
            (x.float() - y).norm(dim=-1).max().item()
            for x, y in ((actual[key], expected), (rounded[key], expected), (expected, 0))
        )
        assert error <= 3 * eager_error + (1e-4 if torch.float32 == DTYPE else 2e-2) * size, key


def check(name: str, rows: Any = ..., calls: int = LAYERS, **inputs: Any) -> None:
    with expect_calls(calls, calls):
        actual = differentiate(build(name, "treadle"), rows, **inputs)
    assert_matches_eager(name, actual, lambda model: differentiate(model, rows, **inputs))


def block_mask(offsets: list[int]) -> torch.Tensor:
    """The (B, 1, S, S) booleans of causal attention within each sequence."""
    blocks = [torch.ones(n, n).tril() for n in torch.tensor(offsets).diff().tolist()]
    whole = torch.block_diag(*blocks).view(BATCH, LENGTH, BATCH, LENGTH)
    return tensor(torch.stack([whole[b, :, b] for b in range(BATCH)])[:, None].bool())


def additive(keep: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, torch.finfo(dtype).min)


@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
def test_a_batch_without_a_mask_needs_no_bias(name: str, requests: list[Any]) -> None:
    check(name)
    assert not any({"bias", "kv_lengths", "kv_offsets"} & set(options) for options in requests)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
def test_padding(name: str, padding: str, requests: list[Any]) -> None:
    keep = keep_rows(*PADDINGS[padding])
    check(name, keep.bool(), attention_mask=keep)
    shapes = {tuple(options["bias"].shape) for options in requests if "bias" in options}
    # A window on both sides lets the queries in the left padding see keys.
    needs_bias = padding == "holes" or (name == "modernbert" and padding in ("left", "both_sides"))
    assert shapes == ({(BATCH, 1, 1, LENGTH)} if needs_bias else set())


@pytest.mark.parametrize(("name", "padding"), [("llama", "right"), ("bert", "both_sides")])
def test_padded_positions_that_see_a_key_match_too(name: str, padding: str) -> None:
    check(name, attention_mask=keep_rows(*PADDINGS[padding]))


def test_a_row_of_nothing_but_padding_stays_finite() -> None:
    keep = keep_rows("." * 20, "..." + "x" * 17, "x" * 20)
    check("llama", keep.bool(), attention_mask=keep)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_position_ids_that_restart_become_offsets(name: str, requests: list[Any]) -> None:
    check(name, position_ids=tensor(POSITIONS))
    for options in requests:
        assert options["q_offsets"].tolist() == OFFSETS
        assert "bias" not in options


@pytest.mark.parametrize("padding", ["unpadded", "both_sides"])
@pytest.mark.parametrize("name", DECODERS)
def test_cu_seq_lens_separate_sequences(name: str, padding: str, requests: list[Any]) -> None:
    keep, offsets = keep_rows(*PADDINGS[padding]), tensor(OFFSETS).int()
    inputs = {"attention_mask": keep, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    with expect_calls(LAYERS, LAYERS):
        actual = differentiate(build(name, "treadle"), keep.bool(), **inputs)
    assert all(("bias" in options) == (padding != "unpadded") for options in requests)

    def run(model: Any) -> dict[str, torch.Tensor]:
        """Eager attention ignores cu_seq_lens, so it gets the masks that they stand for."""
        full = block_mask(OFFSETS) & keep.bool()[:, None, None]
        full, sliding = (additive(x, model.dtype) for x in (full, full.triu(1 - WINDOW)))
        both = {"full_attention": full, "sliding_attention": sliding}
        mask = {"llama": full, "mistral": sliding}.get(name, both)
        return differentiate(model, keep.bool(), attention_mask=mask)

    assert_matches_eager(name, actual, run)


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("name", ["mistral", "gpt_oss", "bert"])
def test_a_4d_mask_replaces_the_models_own(name: str, boolean: bool) -> None:
    keep = torch.rand(BATCH, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(2)) < 0.5
    keep = tensor(keep | torch.eye(LENGTH, dtype=torch.bool))
    with expect_calls(LAYERS, LAYERS):
        mask = keep if boolean else additive(keep, DTYPE)
        actual = differentiate(build(name, "treadle"), attention_mask=mask)
    assert_matches_eager(
        name, actual, lambda model: differentiate(model, attention_mask=additive(keep, model.dtype))
    )


def test_cross_attention_and_position_biases() -> None:
    check(
        "t5",
        calls=3 * LAYERS,
        attention_mask=keep_rows(*PADDINGS["both_sides"]),
        decoder_input_ids=tensor(TOKENS[:, 3:12]),
    )


def unusual_functions() -> dict[str, Callable[..., Any]]:
    causal, both = masking_utils.causal_mask_function, masking_utils.and_masks
    groups = tensor(TOKENS % 3)
    return {
        "chunks": masking_utils.chunked_causal_mask_function(4, tensor([0, 2, 1])),
        "blocks": masking_utils.or_masks(causal, masking_utils.blockwise_overlay(groups - 1)),
        "stripes": both(causal, lambda b, h, q, kv: (q - kv) % 2 == 0),
        "shifted": both(causal, lambda b, h, q, kv: kv <= q - 1),
        "scattered_sequences": both(causal, masking_utils.packed_sequence_mask_function(groups)),
    }


@pytest.mark.parametrize("kind", ["chunks", "blocks", "stripes", "shifted", "scattered_sequences"])
def test_any_other_pattern_becomes_a_boolean_mask(kind: str) -> None:
    arguments = {"batch_size": BATCH, "q_length": LENGTH, "kv_length": LENGTH}
    arguments |= {"mask_function": unusual_functions()[kind], "device": device.MEMORY}
    actual = transformers.AttentionMaskInterface()["treadle"](**arguments)
    assert torch.equal(actual, masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False))


def test_a_model_that_asks_for_a_tensor_gets_one() -> None:
    config, states = build("llama", "treadle").config, tensor(torch.zeros(1, 5, 8))
    mask = masking_utils.create_causal_mask(config, states, None, None, allow_is_causal_skip=False)
    assert torch.equal(mask, tensor(torch.ones(1, 1, 5, 5).tril().bool()))


PROMPTS = {
    "unpadded": ["xxxx"] * 3,
    "left": ["xxxx", "..xx", "...x"],
    "holes": ["x..x", ".x.x", "xxxx"],
}


def generate(model: Any, padding: str, steps: int, **options: Any) -> dict[str, torch.Tensor]:
    """The prompt fits the window, and the tokens that follow leave it."""
    result = model.eval().generate(
        tensor(TOKENS[:, :4]),
        attention_mask=keep_rows(*PROMPTS[padding]),
        max_new_tokens=steps,
        # Forces the tokens, so that a near tie cannot send the models different ways.
        prefix_allowed_tokens_fn=lambda b, tokens: [TOKENS[b, len(tokens)].item()],
        use_cache=True,
        disable_compile="compile_config" not in options,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return {"logits": torch.stack(result.logits)}


@pytest.mark.parametrize("padding", PROMPTS)
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation(name: str, kind: str, padding: str, requests: list[Any]) -> None:
    run = partial(generate, padding=padding, steps=6, cache_implementation=kind)
    with expect_calls(6 * LAYERS):
        actual = run(build(name, "treadle"))
    assert treadle.last_engine() == device.DECODE_ENGINE
    if kind == "static":
        assert all("kv_lengths" in options for options in requests[LAYERS:])
    assert_matches_eager(name, actual, run)


@pytest.mark.parametrize(
    "name", ["llama", pytest.param("gemma2", marks=pytest.mark.devices("cuda"))]
)
def test_the_steps_over_a_static_cache_share_a_graph(
    name: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    """On a GPU, the default configuration replays CUDA graphs."""
    config, steps, replays = transformers.CompileConfig(fullgraph=True), 16, []
    if device.NAME == "cuda":
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(replay(x)))
    else:
        config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    run = partial(generate, padding="left", steps=steps, cache_implementation="static")
    actual = run(build(name, "treadle"), compile_config=config)
    assert treadle.last_engine() == device.DECODE_ENGINE
    # A sliding layer counts on the host. It is traced again as that count changes, and when full.
    assert 1 <= counters["stats"]["unique_graphs"] <= (1 if name == "llama" else 3)
    if device.NAME == "cuda":
        assert not counters["inductor"]["cudagraph_skips"]
        # The prompt is not compiled, and each graph runs once before it is captured.
        assert len(replays) >= steps - 1 - 2 * counters["stats"]["unique_graphs"]
    assert_matches_eager(name, actual, run)


@pytest.mark.devices("cpu")
def test_a_pretrained_model_picks_the_same_greedy_tokens() -> None:
    name, steps = "HuggingFaceTB/SmolLM2-135M-Instruct", 12
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = ["A treadle is", "The three largest cities of France, in order of size, are"]
    prompts = tokenizer(texts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    greedy = partial(model.generate, **prompts, do_sample=False, max_new_tokens=steps)
    wanted = greedy()
    model.set_attn_implementation("treadle")
    with expect_calls(steps * model.config.num_hidden_layers):
        assert greedy(cache_implementation="static").tolist() == wanted.tolist()


@pytest.mark.parametrize("padding", ["unpadded", "holes"])
@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_fed_in_pieces(static: bool, padding: str) -> None:
    keep = keep_rows(*PADDINGS[padding])

    @torch.no_grad()
    def run(model: Any) -> dict[str, torch.Tensor]:
        past = transformers.DynamicCache(config=model.config)
        if static:
            past = transformers.StaticCache(config=model.config, max_cache_len=LENGTH + 5)
        pieces = [
            model(tensor(TOKENS[:, a:b]), attention_mask=keep[:, :b], past_key_values=past).logits
            for a, b in ((0, 3), (3, 5), (5, 14), (14, LENGTH))
        ]
        return {"logits": torch.cat(pieces, 1)[keep.bool()]}

    with expect_calls(4 * LAYERS):
        actual = run(build("gemma2", "treadle"))
    assert_matches_eager("gemma2", actual, run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_the_seed_and_survives_checkpointing(reentrant: bool) -> None:
    def run(seed: int, checkpoint: bool = False) -> dict[str, torch.Tensor]:
        model = build("llama", "treadle", attention_dropout=0.5)
        if checkpoint:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(seed)
        return differentiate(model, position_ids=tensor(POSITIONS))

    with expect_calls(2 * LAYERS, LAYERS):
        recomputed = run(1, checkpoint=True)
    plain = run(1)
    assert torch.equal(recomputed["logits"], plain["logits"])
    assert not torch.equal(run(2)["logits"], plain["logits"])
    for key, expected in plain.items():
        # Only the order of a sum may differ.
        assert (recomputed[key] - expected).norm() <= 4 * torch.finfo(DTYPE).eps * expected.norm()


def test_autocast_reaches_attention() -> None:
    model, tokens = build("gpt_oss", "treadle", torch.float32), tensor(TOKENS)
    with expect_calls(LAYERS, LAYERS):
        with torch.autocast(device.MEMORY.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
    expected = build("gpt_oss", "eager", torch.float32)(tokens, labels=tokens).loss
    torch.testing.assert_close(loss, expected, rtol=1e-2, atol=0)


@pytest.mark.parametrize("batch", ["packed", "padded"])
def test_a_model_compiles_to_one_graph_without_a_square_mask(batch: str) -> None:
    keep = keep_rows(*PADDINGS["both_sides" if batch == "padded" else "unpadded"])
    inputs = {"attention_mask": keep} if batch == "padded" else {"position_ids": tensor(POSITIONS)}
    shapes = set()

    def backend(graph: Any, examples: Any) -> Any:
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        shapes.update(x.shape[-2:] for x in values if isinstance(x, torch.Tensor) and x.ndim == 4)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    model = build("gemma2", "treadle")
    model.compile(backend=backend, fullgraph=True)
    with expect_calls(LAYERS, LAYERS):
        actual = differentiate(model, keep.bool(), **inputs)
    assert shapes
    assert (LENGTH, LENGTH) not in shapes
    assert_matches_eager("gemma2", actual, lambda m: differentiate(m, keep.bool(), **inputs))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"output_attentions": True}, treadle.UnsupportedError, "output_attentions.*eager"),
        ({"indices": TOKENS}, treadle.UnsupportedError, "indices.*sdpa"),
        ({"cu_seq_lens_q": TOKENS}, treadle.InvalidArgumentError, "cu_seq_lens_k"),
        ({"attention_mask": torch.ones(BATCH, LENGTH + 1)}, treadle.InvalidArgumentError, "bias"),
    ],
)
def test_what_is_not_served_is_refused(inputs: Any, error: type[Exception], message: str) -> None:
    with expect_calls(0), pytest.raises(error, match=message):
        build("llama", "treadle")(tensor(TOKENS), **inputs)
