"""Real models of libraries whose code `accelerate` does not read, or reads only in part."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from ..support.compiling import WITH_INDUCTOR, WITHOUT_INDUCTOR
from ..support.servers import ROOT
from .comparing import compare

SLOW = pytest.mark.slow
TIMM = Path(sys.prefix, "timm")  # where the Makefile puts it


def with_random_weights(model):
    """Many of these start at zero, which would hide every error behind them."""
    for x in model.parameters():
        torch.nn.init.normal_(x, mean=float(x.dim() == 1) / 2, std=0.1)
    return model.eval()


def dit(diffusers):
    model = diffusers.DiTTransformer2DModel(2, 16, 4, 8, num_layers=2, sample_size=8)
    labels = {"timestep": torch.tensor([3, 500]), "class_labels": torch.tensor([1, 7])}
    return model, {"hidden_states": torch.randn(2, 4, 8, 8), **labels}


def with_text(hidden_states, **others):
    text = {
        "encoder_hidden_states": torch.randn(2, 5, 24),
        "pooled_projections": torch.randn(2, 12),
    }
    return {"hidden_states": hidden_states, "timestep": torch.rand(2), **text, **others}


def flux(diffusers):
    model = diffusers.FluxTransformer2DModel(
        in_channels=8, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=24, pooled_projection_dim=12,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    places = {"img_ids": torch.randint(4, (16, 3)).float(), "txt_ids": torch.zeros(5, 3)}
    return model, with_text(torch.randn(2, 16, 8), **places)


def sd3(diffusers):
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, num_layers=2, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=24, caption_projection_dim=32, pooled_projection_dim=12,
        out_channels=4, pos_embed_max_size=8, qk_norm="rms_norm",
    )  # fmt: skip
    return model, with_text(torch.randn(2, 4, 8, 8))


@pytest.mark.parametrize(
    ("build", "how"),
    [
        (flux, WITHOUT_INDUCTOR),
        *(pytest.param(x, WITHOUT_INDUCTOR, marks=SLOW) for x in (dit, sd3)),
        *(pytest.param(x, WITH_INDUCTOR, marks=SLOW) for x in (flux, dit, sd3)),
    ],
    ids=lambda x: getattr(x, "__name__", "alone" if x is WITHOUT_INDUCTOR else "inductor"),
)
def test_diffusers(build, how):
    model, inputs = build(pytest.importorskip("diffusers"))
    found = compare(with_random_weights(model), kwargs=inputs, tolerance=1e-4, how=how)
    assert found.kernels["attention_backward"] == 2 and not found.left
    assert found.kernels["feed_forward_backward"] >= 2 and found.kernels["add_norm_backward"] >= 4
    assert found.kernels["qkv_forward"] >= 2
    assert found.kernels["rotary_backward"] == (4 if build is flux else 0)


@SLOW
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_swin(attention):
    config = transformers.SwinConfig(
        image_size=32, patch_size=2, embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4
    )
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    found = compare(with_random_weights(model), torch.randn(2, 3, 32, 32), tolerance=1e-4)
    assert found.kernels["attention_backward"] == found.kernels["feed_forward_backward"] == 4


@pytest.mark.skipif(not TIMM.exists(), reason="needs timm, which `make build` installs")
@pytest.mark.parametrize("names", [["eva"], pytest.param(["vit", "swin"], marks=SLOW)], ids=str)
def test_timm(names):
    """In a process of its own, since transformers has other architectures where it finds timm."""
    command = [sys.executable, "-m", "tests.compile.timm_models", TIMM, *names]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("matches") == 2 * len(names)
