"""What keeps the sweep from passing by doing nothing: who may be skipped, and what must run."""

from pathlib import Path

import transformers
from packaging.version import Version

from . import page

# These must be compared under any version of transformers, and with the sharp tolerance.
_WELL_KNOWN = """albert bart beit bert big_bird biogpt blenderbot bloom camembert clip codegen
cohere convbert convnext ctrl data2vec-text deberta deberta-v2 deit dinov2 distilbert electra ernie
esm exaone4 falcon fnet gemma gemma2 gpt2 gpt_bigcode gpt_neox gptj granite layoutlm llama llava
longt5 m2m_100 mbart megatron-bert mistral mixtral mobilebert modernbert mpnet mpt mt5 nemotron
nystromformer olmo olmo2 opt pegasus persimmon phi phi3 plbart qwen2 qwen3 rembert roberta roformer
siglip stablelm starcoder2 swin t5 umt5 vit wav2vec2 whisper xglm xlm"""
WELL_KNOWN = set(_WELL_KNOWN.split())

# Stock models may well fail in 16 bits, or on a single token. They never fail in these.
ESSENTIAL_CHECKS = {"inference", "left padding", "training", "fused loss", "generation"}

_NO_STOCK_MODEL = Path(__file__).with_name("no_stock_model.txt")
_LISTED_FOR = Version("5.27")


def promised(architecture, settings):
    """The least that it must get, or None. The page speaks for one version of transformers.

    Under another, a model's code may be spelled otherwise, so only the well-known are held to it,
    and those to some plan, the loop and the fused loss.
    """
    version, rows = page.published()
    row = rows.get(page.name_of(architecture, settings))
    if row is None or version == transformers.__version__:
        return row
    plans = page.SOME if row.plans == page.YES else page.NO
    return (
        row._replace(inputs="", plans=plans, padding=page.NO)
        if architecture in WELL_KNOWN
        else None
    )


def may_lack_a_stock_model(architecture, head):
    lines = _NO_STOCK_MODEL.read_text().splitlines()
    listed = {name for line in lines if not line.startswith("#") for name in line.split()}
    if listed & {architecture, f"{architecture}:{head}"}:
        return True
    # An older version has other defaults, and the list cannot speak for it.
    return Version(transformers.__version__) < _LISTED_FOR and architecture not in WELL_KNOWN
