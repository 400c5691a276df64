"""Runs the samples that ship with torch, as a script: importing them freezes torch's flags."""

import warnings

import torch

torch.backends.mha.set_fastpath_enabled(False)
warnings.simplefilter("ignore")

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.testing._internal.common_modules import module_db  # noqa: E402

import transformer_kernels as tk  # noqa: E402
from transformer_kernels.nn.drop_in import DROP_INS  # noqa: E402

from ..support.models import Kernels  # noqa: E402

OPS = {
    "nn.functional.scaled_dot_product_attention": tk.functional.attention,
    "nn.functional.layer_norm": tk.functional.layer_norm,
    "nn.functional.rms_norm": tk.functional.rms_norm,
}


def results(function, leaves, args, kwargs):
    out = function(*args, **kwargs)
    outs = [x for x in (out if isinstance(out, tuple) else [out]) if x is not None]
    leaves = [*leaves, *(x for x in args if torch.is_tensor(x) and x.requires_grad)]
    total = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in outs)
    return [*outs, *torch.autograd.grad(total, leaves, materialize_grads=True)]


def compare(ours, theirs, args, kwargs):
    weights = [list(getattr(f, "parameters", list)()) for f in (ours, theirs)]
    with tk.backend("native"), Kernels() as kernels:
        found = results(ours, weights[0], args, kwargs)
    assert kernels.calls
    # Some samples have norms over two features, which float32 cannot follow. So torch's own error
    # in float32 sets the bound.
    expected = results(theirs, weights[1], args, kwargs)
    widen = lambda x: x.double() if torch.is_tensor(x) and x.is_floating_point() else x  # noqa: E731
    wide = theirs.double() if weights[1] else theirs
    exact = results(wide, weights[1], [*map(widen, args)], {k: widen(x) for k, x in kwargs.items()})
    for x, y, z in zip(found, expected, exact, strict=True):
        assert x.shape == y.shape
        # Where a query sees no key, torch gives NaN if it returns weights. We give zeros.
        if z.isfinite().all():
            assert (x - z).norm() <= 8 * (y - z).norm() + 1e-4 * (1 + z.norm()), (ours, kwargs)


def check_modules():
    for info in module_db:
        for training in (True, False) if info.module_cls in DROP_INS else ():
            options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
            for sample in info.module_inputs_func(info, **options, training=training):
                made, given = sample.constructor_input, sample.forward_input
                classes = (DROP_INS[info.module_cls], info.module_cls)
                ours, theirs = (cls(*made.args, **made.kwargs).train(training) for cls in classes)
                ours.load_state_dict(theirs.state_dict())
                compare(ours, theirs, given.args, given.kwargs)
                yield


def check_ops():
    for info in op_db:
        for sample in info.sample_inputs("cpu", torch.float32, True) if info.name in OPS else ():
            kwargs = {k: x for k, x in sample.kwargs.items() if k != "dropout_p"}
            compare(OPS[info.name], info.op, (sample.input, *sample.args), kwargs)
            yield


if __name__ == "__main__":
    print(len([*check_modules()]), len([*check_ops()]))
