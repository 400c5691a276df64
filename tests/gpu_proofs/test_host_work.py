"""What each layer costs the host, on a CPU and down a GPU's routes. Nothing here is timed."""

import functools
from unittest import mock

import pytest
import torch
import transformers as hf

from transformer_kernels.bench.families import FAMILIES, inputs_for
from transformer_kernels.engine.state import state_of
from transformer_kernels.functional import routing

from ..card import kernels
from ..support import host_work
from ..swap.test_families import family_pair
from ..swap.test_generation import prompts_for

CPU_FRAMES = {False: 40, True: 90}  # in inference, and in training's forward pass
QUICK = ("BERT", "Llama")
on_the_card = pytest.mark.card(kernels="launcher")
each_mode = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
each_precision = pytest.mark.parametrize("precision", ["bf16", "autocast", "fp32"])


def families(names):
    return [pytest.param(x, marks=[] if x in QUICK else [pytest.mark.slow]) for x in names]


def call_of(model, training, precision="fp32", length=14, backward=False, batch=4):
    """On a padded batch. A cache is left out, since making one is transformers' own Python."""
    model.train(training).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    inputs = inputs_for(model, batch, length)
    inputs |= {"use_cache": False} if getattr(model.config, "use_cache", False) else {}

    def call():
        autocast = torch.autocast(model.device.type, torch.bfloat16, precision == "autocast")
        with torch.set_grad_enabled(training), autocast:
            outputs = model(**inputs)
        if backward:
            model.zero_grad()
            outputs.loss.backward()

    return call


def pairs_of(name, device):
    """With two and with four layers, and the count of layers between them."""
    never_dropped = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
    few, many = (family_pair(name, device, layers=n, **never_dropped) for n in (2, 4))
    return few, many, 4 if few[0].config.is_encoder_decoder else 2


@each_mode
@pytest.mark.parametrize("name", FAMILIES)
def test_python_frames_on_a_cpu(name, training):
    few, many, layers = pairs_of(name, "cpu")
    calls = [call_of(fast, training) for _, fast in (few, many)]
    for call in calls * 2:
        call()
    assert (host_work.frames(calls[1]) - host_work.frames(calls[0])) / layers <= CPU_FRAMES[
        training
    ]


@functools.cache
def on_a_gpu(name, training, precision, backward=False, fused=False):
    """Stock's and our counts for each layer, and the syncs that we add to a whole call.

    `fused` takes the routes of a card on which our products have been found to pay. Its batch
    is larger, so that no program is shared with the other routes.
    """
    few, many, layers = pairs_of(name, "cuda")
    # A forecaster would find the garbage that stands for the kernels' results.
    unchecked = mock.patch.object(torch.distributions.Distribution, "_validate_args", False)
    measured = {"90": {"linear": {"16bit qkv": 0, "16bit residual": 0}}}
    with (
        kernels.launches_only(),
        unchecked,
        mock.patch.dict(routing.ROUTES, measured if fused else {}),
    ):
        few, many = (
            [
                host_work.counts(
                    call_of(model, training, precision, 160, backward, 16 if fused else 4)
                )
                for model in models
            ]
            for models in (few, many)
        )
    stock, ours = (host_work.for_each_layer(*both, layers) for both in zip(few, many, strict=True))
    return stock, ours, many[1].syncs - many[0].syncs


@each_mode
@each_precision
@pytest.mark.parametrize("name", families(FAMILIES))
@on_the_card
def test_a_layer_costs_a_gpus_host_less_than_stock_and_never_waits(name, training, precision):
    stock, ours, more_syncs = on_a_gpu(name, training, precision)
    assert ours.frames < stock.frames
    assert ours.syncs == 0 and more_syncs <= 1


# By family and precision: the most launches, and bytes as a share of stock's, in inference.
BUDGETS = {
    ("BERT", "bf16"): (10, 0.5),
    ("BERT", "autocast"): (10, 0.45),
    ("BERT", "fp32"): (10, 0.5),
    ("GPT-2", "bf16"): (8, 0.3),
    ("GPT-2", "autocast"): (9, 0.3),
    ("GPT-2", "fp32"): (9, 0.35),
    ("Llama", "bf16"): (11, 0.3),
    ("Llama", "autocast"): (10, 0.3),
    ("Llama", "fp32"): (13, 0.5),
}


@each_precision
@pytest.mark.parametrize("name", families(["BERT", "GPT-2", "Llama"]))
@on_the_card
def test_launches_and_bytes_moved(name, precision):
    stock, ours, _ = on_a_gpu(name, False, precision)
    launches, share = BUDGETS[name, precision]
    assert ours.launches <= launches and ours.bytes <= share * stock.bytes, (stock, ours)


def least_bytes(name):
    """Each launch of a 16-bit layer reads its operands once and writes its results once."""
    model = family_pair(name, "cpu")[0]
    layer = next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList))[0]
    config, mask = model.config, inputs_for(model, 16, 160)["attention_mask"]
    width, units = config.hidden_size, max(max(x.shape) for x in layer.parameters())
    keys = (
        width
        // config.num_attention_heads
        * getattr(config, "num_key_value_heads", config.num_attention_heads)
    )
    heads = width + 2 * keys
    projections = (width + heads) + 2 * width + 2 * (width + units)
    # Before attention, a pre-norm layer's first norm has no residual. Its second keeps the sum.
    norms = 6 * width if name == "BERT" else 2 * width + 4 * width + width
    rotary = 2 * (width + keys) if name in ("Llama", "Qwen3") else 0
    tokens = int(mask.sum()) if name == "BERT" else mask.numel()
    weights = sum(x.numel() for x in layer.parameters())
    return 2 * (tokens * (projections + (heads + width) + norms + rotary) + weights)


@pytest.mark.parametrize(
    ("name", "launches"), [("BERT", 7), ("GPT-2", 7), ("Llama", 8), ("Qwen3", 8)]
)
@on_the_card
def test_the_fused_routes_launches_and_bytes(name, launches):
    ours = on_a_gpu(name, False, "bf16", fused=True)[1]
    assert ours.launches == launches
    assert least_bytes(name) <= ours.bytes <= 1.15 * least_bytes(name)


@on_the_card
def test_launches_of_a_training_step_under_autocast():
    assert on_a_gpu("BERT", True, "autocast", backward=True, fused=True)[1].launches <= 26


@pytest.mark.parametrize(
    "name", ["BERT", "GPT-2", "Llama", "Mistral", "Gemma 2", "ModernBERT", "BART"]
)
@pytest.mark.parametrize("precision", ["fp32", "autocast"])
def test_no_tensor_grows_with_the_square_of_the_length(name, precision):
    long = {"max_position_embeddings": 1024, "n_positions": 1024}
    # Where a window leaves a query no key, only the whole mask gives eager attention's result.
    long |= {"sliding_window": 600} if name == "Gemma 2" else {}
    model = family_pair(name, "cpu", options={"skip_padding": False}, **long)[1]
    call = call_of(model, True, precision, length=1000)
    call()
    with host_work.Largest() as largest:
        call()
    assert 4 * 1000 * 32 <= largest.elements < 1000 * 1000


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("Llama", 5),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in (
                ("GPT-2", 5),
                ("Qwen3", 5),
                ("Whisper", 8),
                ("T5", 8),
                ("Gemma 3", 5),
                ("BART", 8),
            )
        ),
    ],
)
@on_the_card
def test_a_step_of_generation_on_a_gpu(name, launches):
    """Cross-attention adds three launches."""

    def one_step(layers):
        fast = family_pair(name, "cuda", layers=layers)[1].bfloat16()
        inputs, options = prompts_for(fast), {"eos_token_id": None}
        generate = functools.partial(hf.GenerationMixin.generate, fast, **inputs, **options)
        few, many = (host_work.counts(lambda n=n: generate(max_new_tokens=n)) for n in (4, 6))
        assert state_of(fast).notes["decoding loop"].is_swapped
        return host_work.for_each_layer(few, many, 2)

    with kernels.launches_only():
        few, many = one_step(2), one_step(4)
    assert host_work.for_each_layer(few, many, 2).launches == launches
    assert many.syncs == 0
