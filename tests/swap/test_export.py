"""An exported model holds standard ops, and is right on inputs other than the traced one."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for

from ..support.models import assert_same, batch, pair
from .test_families import family_pair

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


class Positional(nn.Module):
    """Tensors in and one tensor out, which every exporter takes."""

    def __init__(self, model, names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, list(names), fixed

    def forward(self, *tensors):
        given = {name: tensors[index] for index, name in enumerate(self.names)}
        out = self.model(**given, **self.fixed)
        return out if isinstance(out, torch.Tensor) else out[0]


def torch_encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    stock = nn.TransformerEncoder(layer, 1, nn.LayerNorm(32))
    batches = [
        {"src": torch.randn(*mask.shape, 32), "src_key_padding_mask": mask == 0}
        for mask in (inputs["attention_mask"] for inputs in text("right"))
    ]
    return stock, tk.accelerate(copy.deepcopy(stock)), batches, {}


def text(padding):
    """The first is traced. It has no padding, which must not be taken for granted."""
    return [batch(lengths=(7, 7, 7)), batch(padding=padding, lengths=(11, 2, 5, 9))]


def bert(attention="sdpa", name="BertForSequenceClassification", **options):
    return *pair(name, "cpu", attention, options, num_hidden_layers=1), text("right"), {}


def gpt2(attention="sdpa", padding="right"):
    batches = [x if padding else {"input_ids": x["input_ids"]} for x in text(padding or "none")]
    models = pair("GPT2LMHeadModel", "cpu", attention, num_hidden_layers=1)
    return *models, batches, {"use_cache": False}


def family(name):
    stock, fast = family_pair(name, "cpu", layers=1)
    batches = [inputs_for(stock, 3, 7), inputs_for(stock, 4, 11)]
    for inputs in batches:
        del inputs["labels"]
    return stock, fast, batches, {"use_cache": False} if stock.can_generate() else {}


def bert_that_zeroes_padding():
    _, fast, batches, fixed = bert(name="BertModel", skip_padding=True)
    return copy.deepcopy(fast), fast, batches, fixed


MODELS = {
    "encoder": torch_encoder,
    "BERT": bert,
    "GPT-2": gpt2,
    "eager BERT": lambda: bert("eager"),
    "zeroed BERT": bert_that_zeroes_padding,
    "left-padded GPT-2": lambda: gpt2(padding="left"),
    "eager GPT-2": lambda: gpt2("eager", "left"),
    "unmasked GPT-2": lambda: gpt2(padding=None),
    **{name: lambda name=name: family(name) for name in ("GPT-1", "Llama", "BART", "T5", "ViT")},
}


def free_axes(example):
    """The batch, and the length of all but images."""
    return [range(1 if x.dim() == 4 else 2) for x in example]


def dynamic_shapes(example):
    return (tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free_axes(example)),)


def exported(model, example, strict=False):
    shapes = dynamic_shapes(example)
    program = torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    targets = [node.target for node in program.graph.nodes]
    assert {op.namespace for op in targets if hasattr(op, "namespace")} <= {"aten", "higher_order"}
    return program.module()


def traced(model, example):
    script = torch.jit.trace(model, example, check_trace=False)
    assert "transformer_kernels::" not in str(script.inlined_graph)
    torch.jit.save(script, io.BytesIO())  # it refuses a trace that calls Python
    return script


def in_onnx_runtime(proto):
    import onnxruntime

    assert {node.domain for node in proto.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def run(*tensors):
        feed = {x.name: t.numpy() for x, t in zip(session.get_inputs(), tensors, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def onnx_by_dynamo(model, example):
    pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    shapes = dynamic_shapes(example)
    program = torch.onnx.export(model, example, dynamic_shapes=shapes, dynamo=True, verbose=False)
    return in_onnx_runtime(program.model_proto)


def onnx_by_torchscript(model, example):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    axes = {
        f"x{index}": {axis: f"x{index}_{axis}" for axis in free}
        for index, free in enumerate(free_axes(example))
    }
    file = io.BytesIO()
    torch.onnx.export(model, example, file, input_names=[*axes], dynamic_axes=axes, dynamo=False)
    return in_onnx_runtime(onnx.load_from_string(file.getvalue()))


EXPORTERS = {
    "export": exported,
    "strict export": lambda model, example: exported(model, example, strict=True),
    "trace": traced,
    "ONNX": onnx_by_dynamo,
    "TorchScript ONNX": onnx_by_torchscript,
}


MAIN = ["encoder", "BERT", "GPT-2"]
QUICK = [*itertools.product(MAIN, ["export", "trace", "TorchScript ONNX"])]
SLOW = [
    *itertools.product(MAIN, ["strict export", "ONNX"]),
    *itertools.product([name for name in MODELS if name not in MAIN], ["trace"]),
    *itertools.product(["zeroed BERT", "left-padded GPT-2", "unmasked GPT-2", "BART"], ["export"]),
    *itertools.product(["eager BERT", "GPT-1", "Llama", "BART", "T5", "ViT"], ["TorchScript ONNX"]),
    *itertools.product(["eager GPT-2", "left-padded GPT-2", "Llama"], ["ONNX"]),
]


@pytest.mark.parametrize(
    ("name", "exporter"), QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW]
)
def test_standard_ops_match_on_another_shape_and_mask(name, exporter):
    stock, fast, batches, fixed = MODELS[name]()
    stock, fast = (Positional(model, batches[0], **fixed).eval() for model in (stock, fast))
    inputs = [tuple(x.clone() for x in given.values()) for given in batches]
    with torch.no_grad():
        run = EXPORTERS[exporter](fast, inputs[0])
        if (name, exporter) == ("left-padded GPT-2", "ONNX"):
            # ONNX masks with a finite number, so the stock model's export differs at padding too.
            stock = EXPORTERS[exporter](stock, inputs[0])
    for tensors in inputs:
        # With gradients on, torch's encoder computes the padded positions, as an export does.
        assert_same(run(*tensors), stock(*tensors))


@pytest.mark.parametrize("exporter", ["export", "TorchScript ONNX"])
def test_grouped_heads_and_rms_norm_export(exporter):
    class Own(nn.Module):
        def forward(self, *inputs):
            (x,) = inputs
            heads = tk.functional.rms_norm(x, (32,)).unflatten(2, (4, 8)).transpose(1, 2)
            return tk.functional.attention(heads, heads[:, :2], heads[:, 2:], enable_gqa=True)

    run, x = EXPORTERS[exporter](Own(), (torch.randn(3, 7, 32),)), torch.randn(4, 11, 32)
    assert_same(run(x), Own()(x))
