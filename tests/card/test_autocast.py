"""A layer is recorded on the CPU, and has to meet the dtypes that CUDA's autocast will give it."""

import contextlib

import torch
import torch.nn.functional as F

from transformer_kernels.engine.capture.dummy import CheapOps, draws_random_numbers


def _pointwise_ops():
    """All of torch's that take one tensor and nothing else."""
    for name in sorted(set(dir(torch)) & set(dir(torch.Tensor))):
        op = getattr(getattr(torch.ops.aten, name, None), "default", None)
        if op and not (name.endswith("_") or draws_random_numbers(name)):
            is_alias = name.startswith("arc")  # which have no tags
            if (is_alias or torch.Tag.pointwise in op.tags) and len(op._schema.arguments) == 1:
                yield name, getattr(torch, name)


OPS = dict(_pointwise_ops()) | {
    "x ** 2": lambda x: x**2,
    "2 ** x": lambda x: 2**x,
    "1 / x": lambda x: 1 / x,
    "pow in place": lambda x: x.pow_(2),
    "sum of integers": lambda x: x.long().sum(),
    "exp of float64": lambda x: x.double().exp(),
    "mean": lambda x: x.mean(-1),
    "var": lambda x: x.var(-1),
    "sum": lambda x: x.sum(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "cumprod": lambda x: x.cumprod(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "norm": lambda x: x.norm(dim=-1),
    "linalg.norm": lambda x: torch.linalg.norm(x, dim=-1),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "softmax": lambda x: F.softmax(x, -1),
    "softmax in 16 bits": lambda x: F.softmax(x, -1, dtype=x.dtype),
    "softmin": lambda x: F.softmin(x, -1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "rms_norm": lambda x: F.rms_norm(x, (4,)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x),
    **{f.__name__: f for f in (F.normalize, F.softplus, F.gelu, F.silu, F.mish, F.elu)},
}


def test_a_dummy_gives_each_op_the_dtype_that_cudas_autocast_does():
    def dtypes(device, mode):
        with torch.autocast(device, torch.bfloat16), mode:
            return {
                name: op(torch.ones(2, 4, dtype=torch.bfloat16, device=device)).dtype
                for name, op in OPS.items()
                if name != "bitwise_not"
            }

    assert dtypes("cpu", CheapOps(on_gpu=True)) == dtypes("cuda", contextlib.nullcontext())
