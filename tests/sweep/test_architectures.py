"""Each architecture of transformers, at a small size, gives the stock results with every head."""

import functools

import pytest
from transformers import AutoConfig

from . import page
from .checks import compare
from .configs import shrink
from .expectations import ESSENTIAL_CHECKS, WELL_KNOWN, may_lack_a_stock_model, promised
from .explained import FUSED_LOSS, LOOP, PLAN, SKIPS, WHOLE_PLANS
from .stock import ARCHITECTURES, NoStockModel, heads_of, small_stock

EAGER = {"attn_implementation": "eager"}
# Settings that switch a layer to other code than its default config reaches.
VARIANTS = [
    ("bart", EAGER),
    ("bert", EAGER),
    ("cohere", {"use_qk_norm": True}),
    ("dinov2", {"use_swiglu_ffn": True}),
    ("esm", {"position_embedding_type": "rotary"}),
    ("falcon", {"alibi": True}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("falcon", {"parallel_attn": False, "multi_query": False, "num_kv_heads": 4, "bias": True}),
    ("gemma2", EAGER),  # only this caps the scores
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"reorder_and_upcast_attn": True, **EAGER}),
    ("gpt_bigcode", {"multi_query": False}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("llama", EAGER),
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    ("llama4_text", {"attention_chunk_size": 8}),
    ("olmo", {"clip_qkv": 0.5}),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    ("phi", {"qk_layernorm": True}),
    ("stablelm", {"qk_layernorm": True, "use_parallel_residual": True}),
    ("t5", {"feed_forward_proj": "gated-gelu"}),
    ("wav2vec2", {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}),
]
# The quick run: a model of each family, and those that have been wrong.
SAMPLE = [
    *((name, {}) for name in ("bart", "beit", "bert", "llava", "mixtral", "whisper")),
    *((name, {}) for name in ("canine", "doge", "exaone4")),
    ("falcon", {"alibi": True}),
    ("llama", EAGER),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    ("phi", {"qk_layernorm": True}),
]
CASES = [(name, {}) for name in ARCHITECTURES] + VARIANTS
_INPUTS = {"input_ids": "text", "pixel_values": "image"}
_INPUTS |= dict.fromkeys(("input_values", "input_features"), "sound")


def cases():
    for architecture, settings in CASES:
        name = "-".join([architecture, *(f"{key}_{value}" for key, value in settings.items())])
        marks = [] if (architecture, settings) in SAMPLE else [pytest.mark.slow]
        yield pytest.param(architecture, settings, id=name, marks=marks)


def outcome_of(architecture, head, settings, is_first_head):
    for seed in (0, 1):
        stock = small_stock(architecture, head, settings, seed)
        outcome = compare(stock, is_first_head, sharp=architecture in WELL_KNOWN)
        # Where a ReLU's input is within rounding of zero, either side may be the one that drops a
        # term of the gradient. That does not happen again with other weights, and a fault does.
        if not outcome.only_gradients_err:
            break
    return outcome


def support_of(outcomes):
    """Of the heads that ran a check, the first counts, since it runs most of the code."""

    def cell(feature, *checks):
        runs = ([x.features[name] for name in checks if name in x.features] for x in outcomes)
        if not (run := next(filter(None, runs), None)):
            return page.NOT_APPLICABLE
        return page.YES if all(feature in features for features in run) else page.NO

    first = outcomes[0]
    inference = first.features.get("inference", ())
    plans = page.SOME if PLAN in inference else page.NO
    if WHOLE_PLANS in inference:
        trains = WHOLE_PLANS in first.features.get("training", inference)
        plans = page.YES if trains else page.IN_INFERENCE
    skips = any(SKIPS in features for x in outcomes for features in x.features.values())
    has_padding = any("attention_mask" in x.inputs for x in outcomes)
    return page.Support(
        inputs=", ".join(kind for name, kind in _INPUTS.items() if name in first.inputs),
        plans=plans,
        loop=cell(LOOP, "generation", "generation that ends"),
        loss=cell(FUSED_LOSS, "fused loss"),
        padding=page.YES if skips else page.NO if has_padding else page.NOT_APPLICABLE,
    )


def faults_of(architecture, settings, store=lambda support: None):
    """Everything that is wrong, as sentences. Skips the test if there is nothing to compare.

    If its results are stock's, `store` gets its row for the docs.
    """
    faults, outcomes, skipped = [], [], []
    for head in heads_of(architecture):
        try:
            outcome = outcome_of(architecture, head, settings, is_first_head=not outcomes)
        except NoStockModel as error:
            skipped.append(f"{head}: {error}")
            if not may_lack_a_stock_model(architecture, head):
                faults.append(f"{head}: fails in stock, and is not in no_stock_model.txt: {error}")
            continue
        outcomes.append(outcome)
        faults += [f"{head}, {fault}" for fault in outcome.faults]
        for check, error in outcome.stock_errors.items():
            if architecture in WELL_KNOWN and check in ESSENTIAL_CHECKS:
                faults.append(f"{head}, {check}: fails in stock: {error}")
    support, least = support_of(outcomes) if outcomes else None, promised(architecture, settings)
    if not faults:
        store(support)
    if not (outcomes or faults):
        pytest.skip(f"no small stock model: {'; '.join(skipped)}")
    return faults + (support.shortfalls(least) if support and least else [])


@pytest.mark.parametrize(("architecture", "settings"), list(cases()))
def test_equals_stock(architecture, settings):
    page.forget(name := page.name_of(architecture, settings))
    if faults := faults_of(architecture, settings, functools.partial(page.store, name)):
        pytest.fail("\n".join(faults), pytrace=False)


def test_the_page_is_as_the_sweep_writes_it():
    version, rows = page.published()
    assert page.render(rows, version) == page.PAGE.read_text()


def test_the_sweep_finds_the_architectures():
    assert len(ARCHITECTURES) > 400
    assert set(ARCHITECTURES) >= WELL_KNOWN


def test_each_variants_settings_are_ones_that_its_config_has():
    for architecture, settings in VARIANTS:
        config = shrink(AutoConfig.for_model(architecture), settings, narrow=True)
        stored = vars(config) | {"attn_implementation": config._attn_implementation}
        assert settings.items() <= stored.items(), architecture
