"""Every row of the suite, at sizes for a GPU or for a few CPU cores."""

import itertools
import re
from collections.abc import Iterator
from functools import partial

from transformer_kernels.bench.batches import Shape
from transformer_kernels.bench.families import FAMILIES

from . import backend_cases as backend
from . import fine_tuning_cases as fine_tuning
from . import generation_cases as generation
from . import interface_cases as interfaces
from . import model_cases as models
from . import op_cases as ops
from . import own_code_cases as own_code
from . import quantised_cases as quantised
from . import recent_cases as recent
from .recent_models import CLASSES as RECENT
from .workload import DTYPES, EAGER, ON_GPU, OURS, OWN_KERNEL, Case

PASSES = {False: "forward", True: "forward and backward"}
STEPS = {False: "inference", True: "training"}
MAIN = "bf16" if ON_GPU else "fp32"
OTHERS = ("fp16", "fp32") if ON_GPU else ("bf16",)
IMAGES = ("ViT", "DINOv2", "CLIP", "SigLIP")
USUAL = (64, 12, 512, 64) if ON_GPU else (4, 12, 512, 64)
TOKENS = USUAL[0] * USUAL[2]


def _sizes(*sizes: int) -> str:
    return " x ".join(map(str, sizes))


def _attention() -> Iterator[Case]:
    variants = [("", USUAL, dtype, {}) for dtype in (MAIN, *OTHERS)]
    for length in (128, 1024, 4096) if ON_GPU else (128, 2048):
        variants.append(("", (TOKENS // length, 12, length, 64), MAIN, {}))
    variants += [
        ("", (TOKENS // 1024, 8, 1024, 128), MAIN, {}),
        (", causal", (TOKENS // 1024, 12, 1024, 64), MAIN, {"causal": True}),
        (", half padding", USUAL, MAIN, {"padded": True}),
        (", half padding, dropout", USUAL, MAIN, {"padded": True, "dropout_p": 0.1}),
        (", dropout", USUAL, MAIN, {"dropout_p": 0.1}),
        (", learned bias", USUAL, MAIN, {"biased": True}),
        # AlphaFold's row attention: every sequence of an alignment adds the same pair bias.
        (
            ", pair bias, half padding",
            (TOKENS // 128, 8, 256, 32),
            MAIN,
            {"biased": True, "padded": True},
        ),
    ]
    for label, shape, dtype, options in variants:
        for train in (True,) if "dropout_p" in options else PASSES:
            build = partial(ops.attention, DTYPES[dtype], train, shape, **options)
            work = f"{_sizes(*shape)}{label}, {dtype}, {PASSES[train]}"
            yield Case("attention", work, build, shape == USUAL and dtype == MAIN)


def _decoding() -> Iterator[Case]:
    shapes = [(1, 32, 1, 128, 8), (1, 32, 16, 128, 8), (1, 12, 1, 64, 12)]
    for *shape, key_heads in shapes + [(1, 32, 1, 128, 32), (8, 32, 1, 128, 8)] * ON_GPU:
        work = f"{_sizes(*shape)} on {key_heads} heads of 16384 keys, {MAIN}"
        build = partial(ops.decode, DTYPES[MAIN], tuple(shape), key_heads, 16384)
        yield Case("decode", work, build, shape[2] == 1)
    products = [(1, 768, 3072, False), (1, 768, 3072, True), (1, 768, 50257, False)]
    products += [(4, 768, 3072, False), (4, 768, 3072, True)]
    for dtype in () if ON_GPU else (MAIN, *OTHERS):
        for *sizes, conv1d in products:
            work = f"{_sizes(*sizes)}, {'Conv1D' if conv1d else 'Linear'}, {dtype}"
            yield Case("few_rows", work, partial(ops.few_rows, DTYPES[dtype], *sizes, conv1d))


def _norms() -> Iterator[Case]:
    rows = 131072 if ON_GPU else 8192
    variants = [("LayerNorm", rows, 768, dtype, {}) for dtype in (MAIN, OTHERS[-1])]
    variants += [
        ("LayerNorm", rows // 4, 4096, MAIN, {}),
        ("RMSNorm", rows // 4, 4096, MAIN, {"rms": True}),
        ("add + LayerNorm", rows, 768, MAIN, {"dropout_p": 0.0}),
        ("dropout + add + LayerNorm", rows, 768, MAIN, {"dropout_p": 0.1}),
    ]
    for label, *sizes, dtype, options in variants:
        for train in (True,) if options.get("dropout_p") else PASSES:
            build = partial(ops.norm, DTYPES[dtype], train, *sizes, **options)
            work = f"{label} {_sizes(*sizes)}, {dtype}, {PASSES[train]}"
            yield Case("norm", work, build, "dropout" in label)


def _rotary() -> Iterator[Case]:
    shapes = [((8, 32, 2048, 128) if ON_GPU else (2, 32, 1024, 128), 8), ((1, 9, 1, 64), 3)]
    for (shape, key_heads), passes in zip(shapes, (PASSES, [False]), strict=True):
        for train in passes:
            work = f"{_sizes(*shape)} and {key_heads} key heads, {MAIN}, {PASSES[train]}"
            yield Case("rotary", work, partial(ops.rotary, DTYPES[MAIN], train, shape, key_heads))


def _products() -> Iterator[Case]:
    tokens = 16384 if ON_GPU else 1024
    variants = [("GELU", tokens, 768, 3072, dtype) for dtype in (MAIN, OTHERS[0])]
    variants += [("GELU", tokens // 8, 768, 3072, MAIN), ("SwiGLU", tokens, 576, 1536, MAIN)]
    variants += [("SwiGLU", 4096, 4096, 11008, MAIN)] * ON_GPU
    for label, *sizes, dtype in variants:
        for train in PASSES:
            build = partial(ops.feed_forward, DTYPES[dtype], train, *sizes, label == "SwiGLU")
            work = f"{label} {_sizes(*sizes)}, {dtype}, {PASSES[train]}"
            yield Case(
                "feed_forward",
                work,
                build,
                (label, sizes[0], dtype, train) == ("GELU", tokens, MAIN, False),
            )
    for sizes in [(16384, 768, 50257), (4096, 2048, 128256)] if ON_GPU else [(512, 768, 50257)]:
        for train in PASSES:
            work = f"{_sizes(*sizes)}, {MAIN}, {PASSES[train]}"
            yield Case("loss", work, partial(ops.loss, DTYPES[MAIN], train, *sizes))


def _scaling() -> Iterator[Case]:
    """Forward and backward. Each op's first row is its usual size."""
    batch, length = (32, 512) if ON_GPU else (1, 512)
    sizes = [
        ("attention", ops.attention, [(b, 12, n, 64)])
        for b, n in ((batch, length), (10 * batch, length), (batch, 10 * length))
    ]
    for name, build, tokens, rest in (
        ("add + LayerNorm", partial(ops.norm, dropout_p=0.0), 65536 if ON_GPU else 4096, [768]),
        ("feed-forward", ops.feed_forward, batch * length, [768, 3072]),
        ("loss", ops.loss, 4096 if ON_GPU else 256, [768, 50257]),
    ):
        sizes += [(name, build, [n, *rest]) for n in (tokens, 10 * tokens)]
    for name, build, given in sizes:
        label = _sizes(*(given[0] if name == "attention" else given))
        rivals = (EAGER, OURS, OWN_KERNEL)
        build = partial(ops.only, rivals, build, DTYPES[MAIN], True, *given)
        yield Case("scaling", f"{name} {label}", build)


def _model(
    name: str, train: bool, batch: str, dtype: str = MAIN, quick: bool = False, **options
) -> Case:
    size = Shape.parse(batch).batch if name.startswith("ViT") else Shape.parse(batch)
    work = ", ".join([name, str(size), dtype, *options])
    build = partial(
        models.training if train else models.inference, name, DTYPES[dtype], batch, **options
    )
    return Case(STEPS[train], work, build, quick)


def _generation() -> Iterator[Case]:
    names = ("GPT-2", "Llama of 1B" if ON_GPU else "SmolLM2-135M")
    rows = [(name, MAIN, 1, 32) for name in names] + [(name, MAIN, 8, 32) for name in names]
    if not ON_GPU:
        rows += [(name, MAIN, 1, 900) for name in names] + [(name, "bf16", 1, 32) for name in names]
        rows.append(("T5-small", MAIN, 1, 32))
    for name, dtype, batch, length in rows:
        work = f"{name}, {f'{batch} x ' * (batch > 1)}{length} + 64 tokens, {dtype}"
        build = partial(generation.greedy, name, DTYPES[dtype], f"{batch}x{length}", 64)
        yield Case("generation", work, build)
    if not ON_GPU:
        work = "Whisper-tiny, 30 seconds + 64 tokens, fp32"
        yield Case("generation", work, partial(generation.transcription, 64))


def _quantised() -> Iterator[Case]:
    name, batch = ("Llama of 1B", "2x1024") if ON_GPU else ("SmolLM2-135M", "4x32-128")
    for kind in quantised.INSTALLED[ON_GPU:]:
        work = f"{name}, 32 + 64 tokens, {kind}"
        yield Case("quantised", work, partial(quantised.generation, name, kind))
    for kind in quantised.INSTALLED[1:]:
        work = f"{name}, a prompt of 512, {kind}"
        yield Case("quantised", work, partial(quantised.prompt, name, kind, 512))
    for dtype in ("fp32", "bf16")[ON_GPU:] if "NF4" in quantised.INSTALLED else ():
        work = f"{name}, a step of QLoRA, {Shape.parse(batch)}, {dtype}"
        yield Case("quantised", work, partial(quantised.qlora, name, DTYPES[dtype], batch))


def _experts() -> Iterator[Case]:
    tokens, sizes = (4096, recent.A3B) if ON_GPU else (512, {})
    label = "2048 x 768, 8 of 128" if ON_GPU else "1024 x 512, 8 of 32"
    for dtype in (MAIN,) if ON_GPU else (MAIN, *OTHERS):
        for train in PASSES:
            build = partial(recent.experts, DTYPES[dtype], train, tokens, **sizes)
            yield Case("experts", f"{tokens} x {label}, {dtype}, {PASSES[train]}", build)
        if not ON_GPU:
            build = partial(recent.experts_of_a_token, DTYPES[dtype])
            yield Case("experts", f"1 x {label}, {dtype}, forward", build)


def _recent() -> Iterator[Case]:
    if ON_GPU:
        model = "Qwen3-MoE", DTYPES[MAIN]
        build = partial(recent.step, *model, True, 4096, layers=1, **recent.A3B)
        yield Case("recent", f"Qwen3-30B-A3B, 1 layer, {MAIN}, training on 4096 tokens", build)
        # With one layer, choosing the token would take most of a step.
        build = partial(recent.generation, *model, layers=8, **recent.A3B)
        yield Case("recent", f"Qwen3-30B-A3B, 8 layers, {MAIN}, generation", build)
        return
    wide = {"Qwen3-MoE": MAIN, "gpt-oss": "bf16"}
    for name, dtype in (wide | dict.fromkeys(("DeepSeek-V3", "Qwen3.5", "Gemma 4"), MAIN)).items():
        work = f"{name}, 2 layers of 1024, {dtype}"
        for train in STEPS if name in wide else ():
            build = partial(recent.step, name, DTYPES[dtype], train, 512)
            yield Case("recent", f"{work}, {'training' if train else 'prompt'}", build)
        yield Case("recent", f"{work}, generation", partial(recent.generation, name, DTYPES[dtype]))
    for name in RECENT:
        build = partial(recent.generation, name, DTYPES[MAIN], width=512, layers=4)
        yield Case("recent", f"{name}, 4 layers of 512, {MAIN}, generation", build)


def _fine_tuning() -> Iterator[Case]:
    usual, small = ("32x16-128", "8x8-64") if ON_GPU else ("8x16-128", "4x8-32")
    decoder, tokens = ("Llama of 1B", "2x1024") if ON_GPU else ("SmolLM2-135M", "4x32-128")
    rows: list[tuple[str, str, dict]] = [
        ("BERT-base", usual, {}),
        ("BERT-base", usual, {"autocast": True}),
        ("BERT-base", usual, {"autocast": True, "changing": True}),
        ("BERT-base", small, {}),
        ("BERT-base", small, {"autocast": True}),
        ("BERT-base", usual, {"autocast": True, "LoRA": True}),
        ("ModernBERT-base", usual, {"autocast": True}),
        (decoder, tokens, {"autocast": True, "LoRA": True, "fused_loss": True}),
    ]
    for name, batch, options in rows:
        words = [x.replace("changing", "changing lengths") for x in options]
        work = ", ".join(
            [name, str(Shape.parse(batch)), *["fp32"] * ("autocast" not in words), *words]
        )
        yield Case("fine_tuning", work, partial(fine_tuning.steps, name, batch, **options))
    sampling = {"num_generations": 4, "max_completion_length": 64}
    for kind, batch, settings in (
        ("SFT", "8x256-1024" if ON_GPU else "8x32-128", {}),
        ("DPO", "4x256-1024" if ON_GPU else "4x32-128", {}),
        ("GRPO", "2x16-32", sampling),
    ):
        size = f"{Shape.parse(batch)}{', 4 samples of 64 tokens each' * bool(settings)}"
        build = partial(fine_tuning.trainer_steps, kind, decoder, batch, **settings)
        yield Case("fine_tuning", f"TRL's {kind}, {decoder}, {size}", build)
    pairs, encoder = "128x16-128" if ON_GPU else "32x16-128", "all-MiniLM-L6-v2"
    build = partial(fine_tuning.trainer_steps, "sentences", encoder, pairs)
    yield Case("fine_tuning", f"sentence-transformers, {encoder}, {Shape.parse(pairs)}", build)
    work = f"BERT-base, changing lengths, {Shape.parse(usual)}, {MAIN}"
    build = partial(fine_tuning.changing_inference, "BERT-base", DTYPES[MAIN], usual)
    yield Case("inference", work, build)


def _own_code() -> Iterator[Case]:
    dtype, llama = DTYPES[MAIN], "Llama of 1B" if ON_GPU else "SmolLM2-135M"
    tokens = "2x2048" if ON_GPU else "2x256"
    for step, batch in (("inference", tokens), ("training", tokens), ("generation", "1x32")):
        size = "32 + 64 tokens" if step == "generation" else Shape.parse(batch)
        build = partial(own_code.subclassed_mlp, llama, dtype, batch, step)
        yield Case("own_code", f"{llama} with a subclassed MLP, {size}, {MAIN}, {step}", build)
    batch = "32x102-512" if ON_GPU else "8x16-256"
    for option in ("auto", True):
        work = f"BERT-base under a mean of its tokens, {Shape.parse(batch)}, {MAIN}"
        build = partial(own_code.own_head, dtype, batch, option)
        yield Case("own_code", f"{work}, skip_padding={option}", build)
    sizes = (32, 512) if ON_GPU else (2, 256)
    for spelled_out, train in itertools.product((False, True), STEPS):
        kind = "attention written out" if spelled_out else "SDPA"
        work = f"A GPT written by hand, {kind}, {_sizes(*sizes)}, {MAIN}, {STEPS[train]}"
        yield Case("own_code", work, partial(own_code.own_gpt, dtype, train, *sizes, spelled_out))


def _backend() -> Iterator[Case]:
    batch, length = (32, 1024) if ON_GPU else (2, 256)
    images, tokens = (4, 4096) if ON_GPU else (1, 512)
    for dtype, train in itertools.product(("fp32", "bf16"), STEPS):
        kind, given = f"{dtype}, {STEPS[train]}", (DTYPES[dtype], train)
        build = partial(backend.gpt, *given, batch, length)
        yield Case("backend", f"GPT, {_sizes(batch, length)}, {kind}", build)
        build = partial(backend.flux, *given, images, tokens)
        if backend.HAS_DIFFUSERS:
            yield Case("backend", f"Flux, {_sizes(images, tokens)}, {kind}", build)
    build = partial(backend.gpt, DTYPES[MAIN], True, 1, 2048)
    yield Case("backend", f"GPT, 1 x 2048, {MAIN}, training", build)
    for train in STEPS:
        build = partial(backend.gpt, DTYPES[MAIN], train, 3, 7, layers=1, width=192)
        yield Case("backend", f"One tiny layer, 3 x 7 x 192, {MAIN}, {STEPS[train]}", build)


def _interfaces() -> Iterator[Case]:
    shapes = [(3, 7, 200), (37, 333, 1000) if ON_GPU else (5, 333, 600)]
    every = (interfaces.FEATURES, shapes, STEPS, interfaces.INTERFACES)
    for name, shape, train, interface in itertools.product(*every):
        # A lone norm is no model, and compiling is worth its time only for a whole layer.
        if "Norm" in name and interface.startswith("accelerate"):
            continue
        if not interface.endswith("compile") or name == "encoder layer":
            work = f"{name} {_sizes(*shape)}, {MAIN}, {STEPS[train]}, {interface}"
            build = partial(interfaces.through, name, interface, DTYPES[MAIN], train, shape)
            yield Case("interfaces", work, build)


def _models() -> Iterator[Case]:
    if ON_GPU:
        yield _model("BERT-base", False, "1x128", quick=True, cuda_graphs=True)
        yield _model("BERT-base", False, "1x128")
        yield _model("BERT-base", False, "32x512")
        yield _model("BERT-base", False, "32x16-128", "fp32")
        yield _model("GPT-2", True, "8x1024", fused_loss=True)
        yield from (_model("BERT-base", train, "32x102-512") for train in STEPS)
        yield _model("GPT-2", True, "16x1024", fused_loss=True)
        yield _model("BERT-base", True, "32x16-128", autocast=True)
        yield _model("Llama of 1B", False, "4x1024")
        yield _model("Llama of 1B", True, "2x2048", fused_loss=True)
        yield from (_model("all-MiniLM-L6-v2", False, "256x8-128", x) for x in ("fp32", "bf16"))
    else:
        for dtype in (MAIN, *OTHERS):
            for batch in ("1x32", "1x128", "8x128", "8x16-256"):
                yield _model("BERT-base", False, batch, dtype, (batch, dtype) == ("1x128", MAIN))
        for batch in ("8x128", "8x16-256"):
            work = f"BERT-base without the AMD-only products, {Shape.parse(batch)}, fp32"
            yield Case("inference", work, partial(models.as_on_intel, "BERT-base", batch))
        yield _model("BERT-base", True, "8x16-256")
        yield _model("GPT-2", True, "1x512", fused_loss=True)
        yield _model("SmolLM2-135M", True, "2x512", fused_loss=True)
        yield _model("SmolLM2-135M", True, "2x512", fused_loss=True, LoRA=True)

        work = "all-MiniLM-L6-v2, encode, 256 texts of 3 to 60 words, fp32"
        yield Case("inference", work, partial(models.sentences, 256))

    for name in ("DistilBERT", "ModernBERT-base", "MPNet-base"):
        case = _model(name, False, "32x102-512" if ON_GPU else "8x16-256")
        yield case._replace(build=partial(ops.only, (EAGER, OURS), case.build))
    documents, sizes = (64, (16, 1024)) if ON_GPU else (16, (4, 128))
    work = f"Qwen3, 4 layers, {documents} packed documents of 256, {MAIN}"
    yield Case("training", work, partial(models.packed_documents, DTYPES[MAIN], documents, 256))
    work = f"Llama, 4 layers, LoRA on every projection, {_sizes(*sizes)}, {MAIN}"
    yield Case("training", work, partial(models.lora, DTYPES[MAIN], *sizes))
    for name in ("BERT", "GPT-2", "Llama"):
        for train in STEPS:
            yield Case("host", f"{name}, {STEPS[train]}", partial(models.host_time, name, train))

    batch, length = (32, 512) if ON_GPU else (2, 128)
    for train in STEPS:
        for name in ("RoBERTa-base", "GPT-1", "GPT-2", "ViT-base", "T5-small"):
            if (name, train) != ("GPT-2", True):
                case = _model(
                    name, train, f"{batch * (4 if ON_GPU and 'ViT' in name else 1)}x{length}"
                )
                yield (
                    case
                    if ON_GPU
                    else case._replace(build=partial(ops.only, (EAGER, OURS), case.build))
                )
        for name, build in (
            ("reference Transformer", models.reference_transformer),
            ("nn.Transformer", models.torch_transformer),
        ):
            work = f"{name}, {_sizes(batch, length)}, {MAIN}"
            yield Case(STEPS[train], work, partial(build, DTYPES[MAIN], train, batch, length))

    yield from _generation()
    tokens = 32768 if ON_GPU else 2048
    for length in (32, 128, 512, 2048, 8192)[: None if ON_GPU else -1]:
        dtype = "fp16" if ON_GPU else MAIN  # cuDNN's fastest LSTM
        work = f"{_sizes(tokens // length, length)}, {dtype}"
        yield Case("lstm", work, partial(models.beside_lstm, DTYPES[dtype], tokens, length))
    for name in FAMILIES:
        usual = (32, 256) if ON_GPU else (2 if name in IMAGES else 4, 64)
        for dtype in [MAIN] if ON_GPU else [MAIN, "bf16"]:
            for train in STEPS:
                build = partial(models.family, name, DTYPES[dtype], train, *usual)
                yield Case("families", f"{name}, {dtype}, {STEPS[train]}", build)
            if not ON_GPU:
                build = partial(models.family, name, DTYPES[dtype], False, 1, 8)
                yield Case("families", f"{name}, {dtype}, inference on one short input", build)


CASES = [*_attention(), *_decoding(), *_norms(), *_rotary(), *_products(), *_scaling(), *_models()]
CASES += [*_fine_tuning(), *_own_code(), *_interfaces(), *_experts(), *_recent(), *_backend()]
CASES += _quantised()

# For a first look at a card: BERT, GPT-2 and a Llama in each kind of work. A CPU rehearses that.
_FIRST_ON_A_GPU = {
    "inference": r"BERT-base, (1 x 128|32 x 102-512)|GPT-2|Llama of 1B",
    "training": r"BERT-base, 32 x 16-128|GPT-2, 8 x|Llama of 1B",
    "generation": r".*, 32 \+",
}
_FIRST = _FIRST_ON_A_GPU if ON_GPU else {"host": ""}
FIRST = [x for x in CASES if x.group in _FIRST and re.match(_FIRST[x.group], x.work)]
