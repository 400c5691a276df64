"""Products with quantised weights, held to the accuracy rule against the dequantised weights."""

import pytest
import torch

from transformer_kernels.backends import ops
from transformer_kernels.backends.checks import DTYPE_NAMES
from transformer_kernels.backends.extension import tape_ops
from transformer_kernels.engine.quantised import unpack
from transformer_kernels.functional.problems import Samples
from transformer_kernels.functional.quantised import with_scales
from transformer_kernels.functional.trial_weights import FORMATS, format_of, random_weight
from transformer_kernels.reference import quantised as reference
from transformer_kernels.reference.quantised import PLACES, Quantised

from ..support import layouts
from ..support.accuracy import assert_accurate, place
from ..support.backends import BACKENDS
from ..support.direct_calls import outputs
from .test_decoding import LINEARS, linear_call, placed, widened

on_backends = pytest.mark.family("quantised")
SLOW, CPU_ONLY = pytest.mark.slow, pytest.mark.cpu_only
F32, BF16 = torch.float32, torch.bfloat16
INT8, PER_TENSOR, PLAIN, NESTED, INTERLEAVED = FORMATS


def quick(name, every, *chosen):
    """The quick run takes only the chosen values."""

    def marks_of(x):
        return [SLOW] * (x not in chosen) + [CPU_ONLY] * (x == INTERLEAVED)

    return pytest.mark.parametrize(name, [pytest.param(x, marks=marks_of(x)) for x in every])


each_format = quick("format", FORMATS, INT8, NESTED, INTERLEAVED)


def weight_for(format, units, features, block=32):
    samples = Samples(torch.device("cpu"), int(torch.randint(1 << 30, ())))
    return random_weight(samples, format, units, features, block)


def fitted(format, units):
    """An interleaved weight has whole bands of units."""
    return -(-units // 32) * 32 if format == INTERLEAVED else units


def call_for(dtype, formats, tokens, features, widths, block=32, **options):
    """One format stands for all the weights, and None for an ordinary weight."""
    formats = [formats] * len(widths) if isinstance(formats, str) else formats
    widths = [fitted(*pair) for pair in zip(formats, widths, strict=True)]
    weights = {
        f"w_{which}": weight_for(format, units, features, block)
        for which, format, units in zip(PLACES, formats, widths, strict=False)
        if format
    }
    return with_scales(linear_call(dtype, tokens, features, widths, **options)._replace(**weights))


def run(backend, op, *arguments, layout=None):
    """The op's results, once it is known to have left its operands alone."""
    given = [place(x, backend.device) for x in arguments]
    if layout:
        given = [layout(x) if torch.is_tensor(x) else x for x in given]
    results = op(*given)
    for before, after in zip(arguments, given, strict=True):
        assert not torch.is_tensor(before) or torch.equal(before, after.cpu())
    return results


def check_linear(backend, call, layout=None):
    ours = run(backend, ops.quantised_linear, *call, layout=layout)
    results = zip(ours, *map(reference.quantised_linear, (call, widened(call))), strict=True)
    for found, baseline, exact in list(results)[: 1 + call.keep_stream]:
        assert_accurate(found, baseline, exact)


def check_backward(backend, grad, weight, residual=None, layout=None):
    operands = (grad, *weight.tensors, residual)
    ours = run(backend, ops.quantised_linear_backward, *operands, layout=layout)
    rivals = [x @ reference.widened(weight, x.dtype) for x in (grad, grad.double())]
    assert_accurate(ours, *(x if residual is None else x + residual for x in rivals))


def check_widening(backend, weight, dtype, layout=None):
    ours = run(backend, ops.widen_weight, *weight.tensors, DTYPE_NAMES[dtype], layout=layout)
    assert_accurate(ours, *(reference.widened(weight, x) for x in (dtype, torch.float64)))


@on_backends
@each_format
@quick("tokens", [1, 5, 16, 19], 1, 19)
def test_linear(backend, dtype, format, tokens):
    check_linear(backend, call_for(dtype, format, tokens, 96, (19,)))


@SLOW
@on_backends
@quick("format", [INT8, NESTED, INTERLEAVED])
@pytest.mark.parametrize("case", LINEARS)
@pytest.mark.parametrize(("tokens", "precision"), [(1, F32), (5, BF16), (19, F32)], ids=str)
def test_what_is_fused_around_the_product(backend, format, case, tokens, precision):
    check_linear(backend, call_for(precision, format, tokens, 96, **LINEARS[case]))


@SLOW
@on_backends
@pytest.mark.real_speed
@each_format
@pytest.mark.parametrize("case", ["a branch", "gated", "two and a residual"])
@pytest.mark.parametrize("tokens", [200, 800])
def test_many_tokens(backend, dtype, format, case, tokens):
    check_linear(backend, call_for(dtype, format, tokens, 192, block=64, **LINEARS[case]))


@SLOW
@on_backends
@quick("format", [PLAIN, NESTED, INTERLEAVED])
@pytest.mark.parametrize(
    ("block", "features"),
    # The first three end within a step of every kernel, and the others' blocks span several steps.
    [(32, 1056), (64, 2112), (128, 1152), (512, 1536), (4096, 8192)],
)
def test_long_rows_with_each_size_of_block(backend, format, block, features):
    for tokens in (1, 3) if backend.emulated else (1, 3, 40):
        options = {"block": block, "norm": "rms", "keep_stream": True}
        check_linear(backend, call_for(F32, format, tokens, features, (9,), **options))
    weight = weight_for(format, fitted(format, 9), features, block)
    check_widening(backend, weight, F32)
    if not backend.runs_gpu_code:
        check_backward(backend, torch.randn(20, len(weight.codes)), weight)


@on_backends
@quick("features", [1, 7, 83, 1100], 83)
@quick("tokens", [1, 5, 19], 1)
def test_int8_takes_any_count_of_features(backend, dtype, features, tokens):
    check_linear(backend, call_for(dtype, INT8, tokens, features, (5,)))
    check_widening(backend, weight_for(INT8, 5, features), dtype)


@on_backends
@quick("tokens", [1, 5, 19], 1)
@pytest.mark.parametrize(
    ("case", "formats"),
    [
        ("a branch", (NESTED, None, INT8)),
        ("gated", (INT8, PLAIN)),
        pytest.param("norm and qkv", (None, PER_TENSOR, INTERLEAVED), marks=[SLOW, CPU_ONLY]),
        pytest.param("gated", (NESTED, None), marks=SLOW),
        pytest.param("gated", (None, INT8), marks=SLOW),
    ],
    ids=str,
)
def test_one_call_may_mix_formats(backend, tokens, case, formats):
    check_linear(backend, call_for(F32, formats, tokens, 96, **LINEARS[case]))


@SLOW
@on_backends
@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("other", [F32, BF16, torch.float16], ids=str)
def test_a_bias_and_int8s_scales_may_have_another_dtype(backend, dtype, tokens, other):
    call = call_for(dtype, (INT8, NESTED), tokens, 64, (5, 3))
    cast = {x: getattr(call, x).to(other) for x in ("scales_first", "b_first", "b_second")}
    check_linear(backend, call._replace(**cast))


@on_backends
@quick("format", FORMATS, NESTED)
@quick("tokens", [1, 5, 19], 5)
def test_no_operand_need_be_aligned(backend, format, tokens):
    # Only a CPU reads an element whose address is not a multiple of its size.
    layout = layouts.from_element_one if backend.runs_gpu_code else layouts.at_odd_address
    call = call_for(BF16, format, tokens, 96, (5, 5), norm="rms", activation="silu")
    check_linear(backend, call, layout)
    weight = reference.weight_of(call, "first")
    check_widening(backend, weight, BF16, layout)
    if not backend.runs_gpu_code:
        check_backward(backend, torch.randn(tokens, len(weight.codes)), weight, layout=layout)


@SLOW
@on_backends
@pytest.mark.parametrize("tokens", [1, 5, 19])
@layouts.each_layout
def test_strided_tokens_and_int8_rows_with_gaps(backend, tokens, layout):
    call = call_for(F32, (INT8, NESTED), tokens, 96, (5, 6), residual=True, norm="rms")
    names = ("input", "residual", "norm_weight", "b_first", "b_second", "scales_first")
    strided = {name: layout(getattr(call, name)) for name in names}
    call = call._replace(**strided, w_first=layouts.third_of_a_buffer(call.w_first))
    check_linear(backend, call)
    weight = reference.weight_of(call, "first")
    check_widening(backend, weight, F32)
    if not backend.runs_gpu_code:
        grad, residual = (layout(torch.randn(2, tokens, width)) for width in weight.shape)
        check_backward(backend, grad, weight, residual)


@on_backends
def test_no_tokens(backend):
    call = call_for(F32, NESTED, 0, 64, (5,), norm="rms", keep_stream=True)
    out, stream = ops.quantised_linear(*placed(call, backend.device))
    assert (out.shape, stream.shape) == ((0, 1, 5), (0, 1, 64))
    if not backend.runs_gpu_code:
        check_backward(backend, torch.randn(0, 5), reference.weight_of(call, "first"))


@CPU_ONLY
@on_backends
@each_format
@quick("tokens", [1, 5, 19, 200, 800], 19)
def test_backward(backend, dtype, format, tokens):
    weight = weight_for(format, fitted(format, 67), 96)
    grad = torch.randn(tokens, len(weight.codes)).to(dtype)
    for residual in (None, torch.randn(tokens, 96).to(dtype), torch.randn(tokens, 96)):
        check_backward(backend, grad, weight, residual)


@SLOW
@on_backends
@CPU_ONLY
@pytest.mark.real_speed
@each_format
def test_backward_through_many_units(backend, dtype, format):
    weight = weight_for(format, fitted(format, 1101), 160)
    check_backward(backend, torch.randn(40, len(weight.codes)).to(dtype), weight)


@on_backends
@each_format
def test_widening(backend, dtype, format):
    """The scales fill more than one group, which ends within a row."""
    check_widening(backend, weight_for(format, fitted(format, 15), 608), dtype)


@pytest.mark.parametrize("format", [INT8, NESTED])
def test_a_tape_keeps_its_scales_and_follows_their_values(format):
    call = call_for(F32, format, 3, 64, (8,))
    tape_ops.begin()
    out = ops.quantised_linear(*call)[0]
    tape = tape_ops.end()
    before = out.clone()
    call.scales_first.copy_(call.scales_first.flip(0))
    # The order of a row's sum can depend on the number of rows, so take as many as the replay does.
    expected = ops.quantised_linear(*call._replace(input=call.input[:2]))[0]
    # If the tape did not hold the operands, these would take their memory.
    layouts_of = [(x.shape, x.dtype) for x in call if torch.is_tensor(x)]
    del call
    others = [torch.zeros(shape, dtype=kind) for shape, kind in layouts_of * 8]
    tape_ops.replay(tape, 3, 2)
    tape_ops.drop(tape)
    assert torch.equal(out[:2], expected) and not torch.equal(out[:2], before[:2])
    assert torch.equal(out[2], before[2]) and not any(x.any() for x in others)


@pytest.mark.parametrize("checker", [ops, outputs], ids=["C++", "Triton launcher"])
@pytest.mark.parametrize(
    ("format", "name", "spoil", "message"),
    [
        (INT8, "codes", torch.Tensor.byte, "weight must be int8"),
        (INT8, "codes", layouts.every_other, "dense rows"),
        (INT8, "codes", lambda x: x[:0], "must not be empty"),
        (INT8, "scales", lambda x: x.repeat(1, 2), "scales has shape"),
        (PLAIN, "codes", torch.Tensor.char, "weight must be uint8"),
        (PLAIN, "codes", layouts.third_of_a_buffer, "weight must be contiguous"),
        (PLAIN, "levels", lambda x: x[:15], "levels must have shape"),
        (PLAIN, "scales", torch.Tensor.half, "scales must be float32"),
        (PLAIN, "scales", lambda x: x.repeat(2), "power of 2, from 32 on"),
        (PLAIN, "scales", lambda x: x[:32], "power of 2, from 32 on"),
        (NESTED, "scales", torch.Tensor.float, "scales must be uint8"),
        (NESTED, "scale_groups", lambda x: x.repeat(2), "scale_groups must have shape"),
        (NESTED, "scale_levels", lambda x: x[:16], "scale_levels must have shape"),
        (NESTED, "scale_offset", lambda x: None, "must be given together"),
        (INTERLEAVED, "codes", lambda x: x[:16], "multiple of 32"),
        (INTERLEAVED, "scales", torch.Tensor.float, "scales must be bfloat16"),
    ],
)
def test_a_malformed_weight_is_refused(checker, format, name, spoil, message):
    weight = weight_for(format, 32, 96)
    weight = weight._replace(**{name: spoil(getattr(weight, name))})
    with pytest.raises(ValueError, match=message):
        checker.widen_weight(*weight.tensors, "float32")


def test_a_weight_must_take_the_inputs_features():
    call = call_for(F32, PLAIN, 1, 64, (4,))
    with pytest.raises(ValueError, match="w_first takes 64 features, and input has 32"):
        ops.quantised_linear(*call._replace(input=call.input[..., :32]))


def test_the_triton_launchers_refuse_the_interleaved_layout():
    call = call_for(F32, INTERLEAVED, 1, 64, (32,))
    widening = (*reference.weight_of(call, "first").tensors, "float32")
    with BACKENDS["triton_interpreter"].active():
        for op, given in ((ops.quantised_linear, call), (ops.widen_weight, widening)):
            with pytest.raises(ValueError, match="only a CPU reads the interleaved layout"):
                op(*given)


@SLOW
@pytest.mark.parametrize("format", [INT8, PER_TENSOR])
def test_the_reference_widens_as_torchao_does(dtype, format):
    torchao = pytest.importorskip("torchao.quantization")
    layer = torch.nn.Linear(96, 40, dtype=dtype)
    granularity = torchao.PerRow() if format == INT8 else torchao.PerTensor()
    torchao.quantize_(layer, torchao.Int8WeightOnlyConfig(granularity=granularity, version=2))
    weight = unpack(layer.weight)
    assert format_of(weight) == format
    assert torch.equal(reference.widened(weight, dtype), layer.weight.dequantize())


def bitsandbytes_layer(**options):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(384, 64, bias=False)
    layer.weight = bnb.nn.Params4bit(torch.randn(64, 384), False, module=layer, **options)
    return bnb, layer.to("cpu")


@SLOW
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("format", [PLAIN, NESTED])
@pytest.mark.parametrize("block", [64, 128])
def test_the_reference_widens_as_bitsandbytes_does(kind, format, block):
    options = {"quant_type": kind, "compress_statistics": format == NESTED, "blocksize": block}
    bnb, layer = bitsandbytes_layer(**options)
    weight = unpack(layer.weight)
    theirs = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert format_of(weight) == format
    assert torch.equal(reference.widened(weight, F32), theirs)


@SLOW
def test_the_reference_reads_what_bitsandbytes_has_repacked():
    """Repacking rounds the scales to bfloat16."""
    bnb, layer = bitsandbytes_layer(quant_type="nf4", compress_statistics=False)
    before = unpack(layer.weight)
    expected = reference.widened(before._replace(scales=before.scales.bfloat16().float()), F32)
    repack = bnb.functional._convert_weight_packed_for_cpu
    codes, state = repack(layer.weight.data.clone(), layer.weight.quant_state)
    weight = Quantised(codes, state.absmax, state.code)
    assert weight.is_interleaved and torch.equal(reference.widened(weight, F32), expected)
