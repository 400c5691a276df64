"""A user's code meets only stock things: masks, modules, classes, configs, tensors and autograd."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import transformer_kernels as tk

from ..support.models import assert_same, batch, labelled, pair, plans_run, whole_layers
from .test_families import family_pair
from .test_training import step

each_attention = pytest.mark.parametrize("attention", ["sdpa", "eager"])


def both(case, name="Llama", attention=None, **keywords):
    """What `case` gives on a stock model must be what it gives on an accelerated one."""
    models, inputs = family_pair(name, "cpu", attention, **keywords), batch()
    models[1](**inputs)  # so that there are plans to get in the way
    stock, ours = (case(model, inputs) for model in models)
    assert_same(ours, stock, atol=1e-4)
    return ours


def tensors_in(*values):
    leaves = tree_leaves(values)
    foreign = [x for x in leaves if type(x).__module__.startswith("transformer_kernels")]
    assert not foreign
    return [x for x in leaves if isinstance(x, torch.Tensor)]


@each_attention
@pytest.mark.parametrize("option", ["auto", True])
@pytest.mark.parametrize("path", ["layers.1", "layers.1.self_attn", "layers.0.mlp", "norm"])
def test_a_hook_sees_the_stock_arguments(attention, option, path):
    def case(model, inputs):
        seen = []
        model.model.get_submodule(path).register_forward_pre_hook(
            lambda _, *given: seen.extend(tensors_in(given)), with_kwargs=True
        )
        model(**inputs, use_cache=False)
        real = inputs["attention_mask"].bool()  # True gives up the other positions
        return [x[real] if x.shape[:2] == real.shape and option is True else x for x in seen]

    assert both(case, attention=attention, options={"skip_padding": option})


@each_attention
def test_a_hook_that_edits_the_mask_leaves_the_model_causal(attention):
    def hide_the_second_key(module, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[..., 2:, 1] = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        return args, kwargs | {"attention_mask": mask}

    def case(model, inputs):
        model.model.layers[0].register_forward_pre_hook(hide_the_second_key, with_kwargs=True)
        later = inputs["input_ids"].index_fill(1, torch.tensor(20), 9)
        return [
            model(**inputs | {"input_ids": x}).logits[:, :20] for x in (inputs["input_ids"], later)
        ]

    assert torch.equal(*both(case, attention=attention))


def test_a_wrapper_that_is_put_around_a_layer_gets_a_tensor_for_a_mask():
    class Damped(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x, attention_mask, **others):
            seen = attention_mask[:, 0].float().mean(-1, keepdim=True)
            return self.layer(x, attention_mask=attention_mask, **others) * seen

    def case(model, inputs):
        model.model.layers[1] = Damped(model.model.layers[1])
        return model(**inputs).logits

    both(case)


def test_a_registered_attention_function_gets_the_real_module_and_mask(monkeypatch):
    def case(model, inputs):
        seen, stock = [], ALL_ATTENTION_FUNCTIONS["sdpa"]

        def spy(module, *args, **kwargs):
            owners = [layer.self_attn for layer in model.model.layers]
            seen.append((owners.index(module), *tensors_in(args)))
            return stock(module, *args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", spy)
            model(**inputs)
        return seen

    assert len(both(case)) == 2


def test_leaves_keep_their_class_and_the_config_is_the_users_own():
    stock, _ = pair("BertForMaskedLM", attention="eager")
    config, before = stock.config, copy.deepcopy(vars(stock.config))
    leaves = {module: type(module) for module in stock.modules() if not list(module.children())}
    tk.accelerate(stock, fused_loss=True)(**batch())
    assert {module: type(module) for module in leaves} == leaves
    assert stock.config is config and type(config) is transformers.BertConfig
    assert vars(config) == before


def test_a_stock_class_has_one_generated_class():
    models = [pair("BertModel", options={"skip_padding": x})[1] for x in (False, True)]
    models[0].encoder.layer[0].output.register_forward_hook(print)
    layers = [layer for model in models for layer in tk.accelerate(model).encoder.layer]
    assert len(set(map(type, layers))) == 1


@pytest.mark.parametrize("name", ["linear", "layer_norm", "gelu", "dropout"])
def test_a_patched_function_of_torchs_is_called_once_for_each_use(monkeypatch, name):
    def case(model, inputs):
        calls, stock = [], getattr(F, name)
        with monkeypatch.context() as patch:
            patch.setattr(F, name, lambda *a, **k: calls.append(1) or stock(*a, **k) * 1.5)
            return model(**inputs).logits, len(calls)

    # BERT's activation holds on to the function that it was made with.
    assert both(case, "BERT")[1] or name == "gelu"


def test_a_dispatch_mode_sees_torchs_own_ops():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names[-1].append(str(op))
            return op(*args, **(kwargs or {}))

    names, inputs = [], batch()
    for model in pair("BertForSequenceClassification"):
        model(**inputs)
        names.append([])
        with Names():
            model(**inputs)
    assert names[0] == names[1]


def test_a_default_device_is_no_reason_to_step_aside():
    stock, fast = pair("BertForSequenceClassification")
    inputs = batch()
    with torch.device("cpu"), plans_run() as ran:
        assert_same(fast(**inputs).logits, stock(**inputs).logits)
    assert whole_layers(ran) == 2


def clamps_in_place(logits, labels, **_):
    return F.cross_entropy(logits.clamp_(max=0.5).flatten(0, 1), labels.flatten())


def uses_them_twice(logits, labels, **_):
    return F.cross_entropy(logits.view(-1, 50), labels.flatten()) + logits.logsumexp(-1).mean()


def asks_what_they_are(logits, labels, **_):
    loss = F.cross_entropy(logits.view(-1, 50), labels.flatten())
    return loss * (2 if isinstance(logits, torch.Tensor) else 1)


@pytest.mark.parametrize("loss", [clamps_in_place, uses_them_twice, asks_what_they_are])
def test_a_loss_that_does_more_than_hand_the_logits_on_gets_real_ones(loss):
    def case(model, inputs):
        model.loss_function = loss
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fused_loss had no effect")
            return step(model.train(), labelled("Llama", inputs))

    both(case, options={"fused_loss": True})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("when", ["added", "removed"])
def test_a_hook_may_come_or_go_before_a_checkpoints_second_run(reentrant, when):
    def case(model, inputs):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        watched = model.model.layers[1].self_attn.k_proj
        handle = watched.register_forward_hook(lambda *_: None) if when == "removed" else None
        loss = model(**labelled("Llama", inputs), use_cache=False).loss
        handle.remove() if handle else watched.register_forward_hook(lambda *_: None)
        loss.backward()
        return [x.grad for x in model.parameters()]

    both(case)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["Llama", "BERT", "GPT-2"])
def test_a_layers_result_may_be_edited_in_place(name, frozen):
    def case(model, inputs):
        layer = next(m for m in model.modules() if type(m).__name__.endswith(("Layer", "Block")))
        layer.register_forward_hook(lambda module, args, out: tree_leaves(out)[0].mul_(2))
        layer.requires_grad_(not frozen)
        return step(model, labelled(type(model).__name__, inputs))

    both(case, name)


@pytest.mark.parametrize("option", ["skip_padding", "fused_loss", "cuda_graphs"])
@pytest.mark.parametrize("value", ["no", None, 2, [True]], ids=str)
def test_a_bad_option_is_named_and_the_model_left_as_it_was(option, value):
    model = pair("GPT2LMHeadModel")[0]
    with pytest.raises(ValueError, match=f"{option} must be"):
        tk.accelerate(model, **{option: value})
    assert type(model) is transformers.GPT2LMHeadModel


WEIGHT = 1.0


def test_a_users_forward_sees_its_real_globals(monkeypatch):
    class Weighted(transformers.BertForSequenceClassification):
        def forward(self, input_ids, labels):
            loss = nn.CrossEntropyLoss()
            assert isinstance(loss, nn.CrossEntropyLoss)
            return WEIGHT * loss(super().forward(input_ids).logits, labels)

    model = tk.accelerate(Weighted(pair("BertModel")[0].config).eval())
    given = batch()["input_ids"], torch.tensor([0, 1, 1, 0])
    before = model(*given)
    monkeypatch.setitem(globals(), "WEIGHT", 3.0)
    assert_same(model(*given), 3 * before)


def test_a_librarys_global_may_be_patched_and_put_back(monkeypatch):
    def case(model, inputs):
        losses = []
        for loss in [nn.CrossEntropyLoss, nn.MultiMarginLoss] * 2:
            monkeypatch.setattr("transformers.models.bert.modeling_bert.CrossEntropyLoss", loss)
            losses.append(model(**inputs).loss)
        return losses

    models = pair("BertForSequenceClassification", problem_type="single_label_classification")
    inputs = labelled("BertForSequenceClassification", batch())
    assert_same(*(case(model, inputs) for model in models))


def test_a_users_mask_function_never_runs_on_a_sample(monkeypatch):
    functions, lengths = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, []
    stock = functions["sdpa"]

    def spy(**asked):
        lengths.append(asked["kv_length"])
        return stock(**asked)

    monkeypatch.setitem(functions._global_mapping, "sdpa", spy)
    pair("BertForSequenceClassification", type_vocab_size=3)[1](**batch())
    assert lengths == [21]


def test_a_dropout_schedule_causes_no_new_analysis(monkeypatch):
    model, inputs = pair("BertForSequenceClassification")[1].train(), batch()
    model(**inputs)
    monkeypatch.setattr("transformer_kernels.huggingface.bound_model._bind", None)
    for rate in (0.11, 0.12, 0.13):
        model.dropout.p = model.bert.embeddings.dropout.p = rate
        model(**inputs)


def test_no_sample_is_made_of_a_large_argument():
    """As the encoder's attentions are, which Whisper hands on for word timestamps."""
    stock, fast = family_pair("BART", "cpu")
    attentions = (torch.zeros(()).expand(1, 2, 1500, 1500),)
    hidden = torch.randn(1, 5, stock.config.d_model)
    given = transformers.modeling_outputs.BaseModelOutput(hidden, attentions=attentions)
    inputs = {"decoder_input_ids": torch.tensor([[4, 5]]), "encoder_outputs": given}
    assert_same(fast(**inputs).logits, stock(**inputs).logits)
    assert "its argument encoder_outputs is too large" in str(tk.explain(fast))
