"""What keeps the sweep from passing by doing nothing: who may be skipped, and what must run."""

from pathlib import Path

import transformers
from packaging.version import Version

from .explained import FUSED_LOSS, LOOP, PLAN

# These must be compared under any version of transformers, and with the sharp tolerance.
_IN_THE_LOOP = """bart bert big_bird biogpt blenderbot camembert ctrl data2vec-text electra ernie
exaone4 gemma gemma2 gpt2 gpt_bigcode gpt_neox granite llama mbart mistral mt5 nemotron olmo olmo2
opt pegasus persimmon phi phi3 plbart qwen2 qwen3 roberta stablelm starcoder2 t5 umt5 whisper"""
_WITH_PLANS = """albert beit clip codegen cohere deit dinov2 distilbert esm falcon gptj layoutlm
llava longt5 m2m_100 mixtral mobilebert modernbert mpnet siglip swin vit wav2vec2 xlm"""
_REDIRECTED = """bloom convbert convnext deberta deberta-v2 fnet megatron-bert mpt nystromformer
rembert roformer xglm"""
WELL_KNOWN = {*_IN_THE_LOOP.split(), *_WITH_PLANS.split(), *_REDIRECTED.split()}
# With these settings `generate` takes transformers' steps.
_OUTSIDE_THE_LOOP = {"gpt2": "reorder_and_upcast_attn", "stablelm": "qk_layernorm"}

# Stock models may well fail in 16 bits, or on a single token. They never fail in these.
ESSENTIAL_CHECKS = {"inference", "left padding", "training", "fused loss", "generation"}

_NO_STOCK_MODEL = Path(__file__).with_name("no_stock_model.txt")
_LISTED_FOR = Version("5.27")


def required_features(architecture, settings):
    """By check: what `explain` must say has run, for one head at least."""
    plans = {"inference": PLAN, "training": PLAN}
    if _OUTSIDE_THE_LOOP.get(architecture) in settings:
        return plans
    if architecture in _IN_THE_LOOP.split():
        return plans | {"fused loss": FUSED_LOSS, "generation": LOOP, "generation that ends": LOOP}
    return plans if architecture in _WITH_PLANS.split() else {}


def may_lack_a_stock_model(architecture, head):
    lines = _NO_STOCK_MODEL.read_text().splitlines()
    listed = {name for line in lines if not line.startswith("#") for name in line.split()}
    if listed & {architecture, f"{architecture}:{head}"}:
        return True
    # An older version has other defaults, and the list cannot speak for it.
    return Version(transformers.__version__) < _LISTED_FOR and architecture not in WELL_KNOWN
