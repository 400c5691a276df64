"""`timm_models.py FOLDER NAME...` compares timm's models, with SDPA and without."""

import sys
from unittest import mock

import torch

from .comparing import compare

# timm imports torchvision for its data, whose wheels do not load beside a CPU-only torch.
_OF_TORCHVISION = ("", ".ops.misc", ".datasets", ".transforms", ".transforms.functional")
_SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 3}
_SWIN = {"img_size": 32, "patch_size": 2, "embed_dim": 16, "window_size": 4}
MODELS = {
    "vit": ("vit_tiny_patch16_224", _SMALL),
    "eva": ("eva02_tiny_patch14_224", _SMALL),
    "swin": ("swin_tiny_patch4_window7_224", _SWIN | {"depths": (2,), "num_heads": (2,)}),
}


def check(timm, name, uses_sdpa):
    torch.manual_seed(0)
    torch.compiler.reset()
    timm.layers.set_fused_attn(uses_sdpa, experimental=True)
    model = timm.create_model(MODELS[name][0], num_classes=5, **MODELS[name][1]).eval()
    for x in model.parameters():
        torch.nn.init.normal_(x, mean=float(x.dim() == 1) / 2, std=0.1)
    found = compare(model, torch.randn(2, 3, 32, 32), tolerance=1e-4)
    assert found.kernels["attention_backward"] == found.kernels["feed_forward_backward"] == 2, found
    assert found.kernels["add_norm_backward"] >= 4 and not found.left, found
    assert found.kernels["rotary_backward"] == (4 if name == "eva" else 0), found
    print(name, "matches")


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    sys.path.append(folder)
    absent = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (torch.nn.Module,), {}))
    sys.modules.update({f"torchvision{part}": absent for part in _OF_TORCHVISION})
    import timm

    for model_name in names:
        for sdpa in (True, False):
            check(timm, model_name, sdpa)
