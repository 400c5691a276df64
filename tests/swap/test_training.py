"""Training an accelerated model, against the stock one."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers

import transformer_kernels as tk
from transformer_kernels.bench.families import loss_of

from ..support.accuracy import assert_accurate
from ..support.models import NO_DROPOUT, Kernels, assert_same, batch, labelled, pair, run, tiny

MODELS = [
    "BertForSequenceClassification",
    "BertForMaskedLM",
    "RobertaForMaskedLM",
    "GPT2LMHeadModel",
]
LANGUAGE_MODELS = [*MODELS[1:], "BertLMHeadModel"]

NEEDS_REAL_KERNELS = pytest.mark.not_simulated("Inductor launches kernels of its own")


def training_pair(name, device, attention="sdpa", **options):
    settings = NO_DROPOUT | ({"is_decoder": True} if name == "BertLMHeadModel" else {})
    return [model.train() for model in pair(name, device, attention, options, **settings)]


def step(model, inputs, **keywords):
    """The loss and every gradient."""
    model.zero_grad()
    loss = loss_of(model(**inputs, **keywords))
    loss.backward()
    return {"loss": loss} | {n: x.grad for n, x in model.named_parameters() if x.grad is not None}


def native_step(model, inputs, **keywords):
    with tk.backend("native"), Kernels() as kernels:
        return step(model, inputs, **keywords), kernels.calls


@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients(device, name, attention, padding):
    stock, fast = training_pair(name, device, attention)
    inputs = labelled(name, batch(device, padding))
    ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs))
    skips = "Classification" in name and padding == "right"
    assert kernels["packed_attention_backward" if skips else "attention_backward"] == 2
    assert kernels["feed_forward_backward"] == 2 and kernels["add_norm_backward"] >= 5


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "GPT2LMHeadModel"])
def test_checkpointing_replays_dropout_and_skipped_padding(device, name, reentrant):
    plain = tk.accelerate(tiny(name, device).train())
    frugal = copy.deepcopy(plain)
    frugal.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs, results = labelled(name, batch(device)), []
    for model in (plain, frugal):
        torch.manual_seed(5)
        results.append(native_step(model, inputs))
    assert_same(results[1][0], results[0][0])
    op = "attention_forward" if "GPT2" in name else "packed_attention_forward"
    assert [kernels[op] for _, kernels in results] == [2, 4]


@pytest.mark.parametrize(
    "name",
    ["BertForSequenceClassification", pytest.param("GPT2LMHeadModel", marks=pytest.mark.slow)],
)
def test_a_compiled_model_checkpoints(device, name):
    torch.compiler.reset()
    stock, fast = training_pair(name, device)
    fast.loss_type = stock.loss_type or "ForCausalLM"
    fast.gradient_checkpointing_enable({"use_reentrant": False})
    fast.compile(fullgraph=True, backend="aot_eager")
    inputs = labelled(name, batch(device)) | {"use_cache": False}
    assert_same(step(fast, inputs), step(stock, inputs))


def test_reentrant_checkpointing_on_the_default_route(device):
    stock, fast = training_pair("GPT2LMHeadModel", device)
    fast.gradient_checkpointing_enable({"use_reentrant": True})
    inputs = labelled("GPT2", batch(device))
    assert_same(step(fast, inputs), step(stock, inputs))


def test_a_layer_whose_forward_is_swapped_still_checkpoints():
    model = tk.accelerate(tiny("OPTForCausalLM", ffn_dim=48, word_embed_proj_dim=32).train())
    model.gradient_checkpointing_enable()
    calls = []
    model.model.decoder.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    step(model, labelled("OPT", batch()))
    assert len(calls) == 2


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fused_loss", [False, True])
@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel"])
def test_autocast_with_a_loss_scaler(device, name, fused_loss, narrow):
    stock, fast = training_pair(name, device, fused_loss=fused_loss)
    inputs = labelled(name, batch(device))

    def gradients(model, dtype):
        scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=dtype == torch.float16)
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = model(**inputs).loss
        scaler.scale(loss).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        return torch.cat([x.grad.flatten() for x in model.parameters()])

    exact = gradients(copy.deepcopy(stock).double(), None)
    with tk.backend("native"):
        assert_accurate(gradients(fast, narrow), gradients(stock, narrow), exact)


def test_the_scaler_sees_an_overflow(device):
    _, fast = training_pair("GPT2LMHeadModel", device)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40)
    before = copy.deepcopy(fast.state_dict())
    with torch.autocast(device, torch.float16), tk.backend("native"):
        loss = fast(**labelled("GPT2", batch(device))).loss
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(fast.parameters()))
    assert_same(fast.state_dict(), before, atol=0, rtol=0)


def test_tied_weights_stay_one_parameter_of_an_earlier_optimiser(device):
    models = [tiny("GPT2LMHeadModel", device, **NO_DROPOUT)]
    models.append(copy.deepcopy(models[0]))
    optimisers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    tk.accelerate(models[1], fused_loss=True)
    inputs = labelled("GPT2", batch(device))
    for model, optimiser in zip(models, optimisers, strict=True):
        step(model, inputs)
        optimiser.step()
    assert models[1].lm_head.weight is models[1].transformer.wte.weight
    assert_same(models[1].state_dict(), models[0].state_dict())


def test_gradient_penalty_on_an_eager_model(device):
    name, results = "BertForSequenceClassification", []
    inputs = labelled(name, batch(device))
    for model in training_pair(name, device, "eager"):
        with tk.backend("native"):
            weights = list(model.parameters())
            grads = torch.autograd.grad(model(**inputs).loss, weights, create_graph=True)
            results.append(torch.autograd.grad(sum(g.square().sum() for g in grads), weights))
    assert_same(results[1], results[0], atol=2e-4)


@pytest.mark.parametrize(
    "compiler",
    ["aot_eager", pytest.param("inductor", marks=[pytest.mark.slow, NEEDS_REAL_KERNELS])],
)
@pytest.mark.parametrize(
    "name", ["BertForMaskedLM", pytest.param("GPT2LMHeadModel", marks=pytest.mark.slow)]
)
def test_compiled_training_at_changing_lengths(device, name, compiler):
    torch.compiler.reset()
    stock, fast = training_pair(name, device, fused_loss=True)
    if "GPT2" in name:
        fast.loss_type = (
            "ForCausalLM"  # left unset, the stock code logs a warning, which Dynamo refuses
        )
    fast.compile(fullgraph=True, dynamic=True, backend=compiler)
    for index, longest in enumerate((17, 33)):
        inputs = labelled(name, batch(device, lengths=(longest, 5, 9))) | {"use_cache": False}
        with (
            tk.backend("native"),
            torch.compiler.set_stance("fail_on_recompile" if index else "default"),
        ):
            assert_same(step(fast, inputs), step(stock, inputs))


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_fused_loss(device, name):
    stock, fast = training_pair(name, device, fused_loss=True)
    inputs = labelled(name, batch(device))
    ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs))
    assert kernels["linear_cross_entropy_forward"] == 1
    assert fast(**inputs).logits is None
    assert_same(fast(**inputs, return_dict=False)[0], ours["loss"])
    assert tk.verify(fast, **inputs).ok
    del inputs["labels"]
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)


@pytest.mark.parametrize("training", [False, True])
def test_logits_stay_by_default_and_come_back_with_restore(device, training):
    stock, fast = (model.train(training) for model in training_pair("GPT2LMHeadModel", device))
    inputs = labelled("GPT2", batch(device))
    assert_same(fast(**inputs).logits, stock(**inputs).logits)
    tk.restore(tk.accelerate(fast, fused_loss=True))
    assert type(fast.lm_head) is torch.nn.Linear
    assert torch.equal(fast(**inputs).logits, stock(**inputs).logits)


def test_true_returns_logits_in_eval_mode_and_always_does_not(device):
    stock, fast = pair("GPT2LMHeadModel", device, options={"fused_loss": True})
    inputs = labelled("GPT2", batch(device))
    expected = stock(**inputs)
    assert_same(fast(**inputs).logits, expected.logits)
    outputs = tk.accelerate(fast, fused_loss="always")(**inputs)
    assert outputs.logits is None
    assert_same(outputs.loss, expected.loss)


def test_micro_batches_add_up_to_the_whole_batch(device):
    stock, fast = training_pair("GPT2LMHeadModel", device, fused_loss=True)
    inputs = labelled("GPT2", batch(device))
    count = (inputs["labels"][:, 1:] != -100).sum()
    halves = [{k: x[part] for k, x in inputs.items()} for part in (slice(1), slice(1, None))]
    first, second = (step(fast, half, num_items_in_batch=count) for half in halves)
    assert_same({name: first[name] + second[name] for name in first}, step(stock, inputs))


def test_labels_that_are_shifted_already(device):
    stock, fast = training_pair("GPT2LMHeadModel", device, fused_loss=True)
    inputs = labelled("GPT2", batch(device))
    inputs["shift_labels"] = inputs["labels"].roll(3, dims=1)
    assert_same(step(fast, inputs), step(stock, inputs))


def smoothed_and_weighted(logits, labels, vocab_size, **_):
    losses = F.cross_entropy(
        logits.view(-1, vocab_size), labels.view(-1), reduction="none", label_smoothing=0.2
    )
    return (losses * torch.linspace(0, 1, len(losses), device=losses.device)).mean()


def reads_the_logits(logits, labels, **_):
    penalty = torch.logsumexp(2 * logits[:, :-1], dim=-1).mean() + (logits / 3).softmax(-1).max()
    return penalty + F.cross_entropy(logits.transpose(1, 2), labels)


@pytest.mark.parametrize(
    ("loss_function", "fused"), [(smoothed_and_weighted, 1), (reads_the_logits, 0)]
)
def test_a_users_own_loss_function(device, loss_function, fused):
    stock, fast = training_pair("GPT2LMHeadModel", device, fused_loss=True)
    stock.loss_function = fast.loss_function = loss_function
    inputs = labelled("GPT2", batch(device))
    with contextlib.nullcontext() if fused else pytest.warns(UserWarning, match="had no effect"):
        ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs))
    assert kernels["linear_cross_entropy_backward"] == fused


@pytest.mark.parametrize("name", ["GPT2DoubleHeadsModel", "OPTForCausalLM"])
def test_fused_loss_through_slices_and_copies(name):
    stock, fast = pair(name, options={"fused_loss": "always"}, ffn_dim=48, word_embed_proj_dim=32)
    inputs = labelled(name, batch())
    ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs))
    assert kernels["linear_cross_entropy_forward"] == 1


def test_logits_are_returned_when_no_loss_was_computed():
    stock, fast = pair("BertForPreTraining", options={"fused_loss": "always"})
    inputs = labelled("Masked", batch())  # it wants next_sentence_label too
    with pytest.warns(UserWarning, match="had no effect"):
        assert_same(fast(**inputs).to_tuple(), stock(**inputs).to_tuple())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Gemma2", {"final_logit_softcapping": 1.5, "head_dim": 16}),
        ("Granite", {"logits_scaling": 4.0}),
        ("Cohere", {"logit_scale": 0.25}),
    ],
)
def test_the_fused_loss_takes_a_models_cap_or_scale(device, name, settings):
    settings = settings | {"num_key_value_heads": 2, "options": {"fused_loss": "always"}}
    stock, fast = pair(f"{name}ForCausalLM", device, "eager", **settings)
    inputs = labelled(name, batch(device))
    ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs))
    assert kernels["linear_cross_entropy_forward"] == 1


def test_a_fused_loss_that_is_returned_bare():
    class Bare(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            return super().forward(input_ids, labels=labels, use_cache=False).loss

    stock, ids = Bare(tiny("LlamaForCausalLM").config), batch()["input_ids"]
    with Kernels() as kernels:
        assert_same(tk.accelerate(copy.deepcopy(stock), fused_loss=True)(ids, ids), stock(ids, ids))
    assert kernels.calls["linear_cross_entropy_forward"] == 1


def test_a_hook_on_the_head_gets_real_logits(device):
    models = training_pair("BertForMaskedLM", device, fused_loss=True)
    for model in models:
        model.cls.register_forward_hook(lambda module, args, out: torch.Tensor.flip(out, [-1]))
    inputs = labelled("BertForMaskedLM", batch(device))
    assert_same(step(models[1], inputs), step(models[0], inputs))
    assert "fused loss is off: cls has hooks" in str(tk.explain(models[1]))


@pytest.mark.parametrize("model", [lambda: tiny("BertModel"), lambda: torch.nn.LayerNorm(3)])
def test_fused_loss_needs_a_language_model(model):
    with pytest.raises(ValueError, match="fused_loss=True needs"):
        tk.accelerate(model(), fused_loss=True)


def compiled_step(fast, inputs):
    """The loss and gradients, and the ops in the one graph."""
    ops = []

    def record(graph, example):
        ops.extend(str(node.target) for node in graph.graph.nodes)
        return graph.forward

    torch.compiler.reset()
    fast.compile(fullgraph=True, backend=record)
    return step(fast, inputs), " ".join(ops)


SEQ2SEQ = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
SEQ2SEQ |= {"decoder_attention_heads": 2, "decoder_start_token_id": 0, "pad_token_id": 1}
SEQ2SEQ |= {"num_hidden_layers": 1, "num_decoder_layers": 1, "d_kv": 16, "d_ff": 48}  # for T5


@pytest.mark.parametrize(
    "name",
    [
        "BartForConditionalGeneration",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("T5ForConditionalGeneration", "MarianMTModel", "BartForCausalLM")
        ),
    ],
)
def test_a_compiled_model_that_builds_its_loss_holds_no_logits(name):
    stock, fast = pair(name, options={"fused_loss": "always"}, **SEQ2SEQ)
    inputs = labelled(name, batch()) | {"use_cache": False}
    ours, ops = compiled_step(fast, inputs)
    assert "linear_cross_entropy_forward" in ops
    assert_same(ours, step(stock, inputs), atol=1e-4)


@pytest.mark.slow
def test_a_compiled_model_that_cannot_fuse_its_loss_warns():
    stock, fast = pair("GPT2LMHeadModel", options={"fused_loss": "always"}, num_hidden_layers=1)
    stock.loss_function = fast.loss_function = reads_the_logits
    inputs = labelled("GPT2", batch()) | {"use_cache": False}
    with pytest.warns(UserWarning, match="had no effect"):
        assert_same(compiled_step(fast, inputs)[0], step(stock, inputs))


def test_a_fused_loss_with_every_label_ignored(device):
    stock, fast = training_pair("BertForMaskedLM", device, fused_loss=True)
    inputs = batch(device)
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    ours = native_step(fast, inputs)[0]
    assert_same(ours, step(stock, inputs), equal_nan=True)
    assert ours.pop("loss").isnan() and all(x.isfinite().all() for x in ours.values())


def test_a_label_outside_the_vocabulary_is_named():
    _, fast = training_pair("GPT2LMHeadModel", "cpu", fused_loss=True)
    inputs = labelled("GPT2", batch())
    with pytest.raises((IndexError, ValueError), match="77"):
        fast(**inputs | {"labels": torch.full_like(inputs["labels"], 77)})
    del inputs["labels"]
    assert type(fast(**inputs).logits) is torch.Tensor  # the failed call left no head waiting


def test_a_bias_table_gets_its_gradient_when_all_else_is_frozen(device):
    models = pair("T5ForConditionalGeneration", device, "eager", **SEQ2SEQ)
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("relative_attention_bias" in name)
    inputs = labelled("T5", batch(device, lengths=(9, 4, 7)))
    ours, kernels = native_step(models[1], inputs)
    assert len(ours) == 3 and kernels["attention_backward"]
    assert_same(ours, step(models[0], inputs))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "LlamaForCausalLM"])
def test_a_batch_of_upstream_gradients(device, name, autocast):
    model = pair(name, device, "eager")[1]
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        out = model(**batch(device)).logits.float()
    upstream, weights = torch.randn(2, *out.shape, device=device), list(model.parameters())
    gradients = functools.partial(torch.autograd.grad, out, weights, retain_graph=True)
    one_by_one = [torch.stack(x) for x in zip(*map(gradients, upstream), strict=True)]
    for together in (gradients(upstream, is_grads_batched=True), torch.vmap(gradients)(upstream)):
        ours, expected = (
            torch.cat([x.flatten() for x in grads]) for grads in (together, one_by_one)
        )
        assert (ours - expected).norm() < (0.02 if autocast else 1e-5) * expected.norm()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_weight_that_the_loss_does_not_reach_has_no_gradient(device, autocast):
    found = []
    for model in pair("LlamaForCausalLM", device):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            cache = model(batch(device)["input_ids"], use_cache=True).past_key_values
        cache.layers[1].keys.square().sum().backward()
        found.append({name for name, x in model.named_parameters() if x.grad is not None})
    assert found[0] == found[1]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("learned", ["q_proj", "k_proj", "v_proj"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Qwen3ForCausalLM"])
def test_a_frozen_projections_part_of_the_cache_needs_no_gradient(device, name, learned, autocast):
    models, inputs = pair(name, device, num_key_value_heads=2), labelled(name, batch(device))
    found = []
    for model in models:
        for key, x in model.named_parameters():
            x.requires_grad_(learned in key)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            cache = model(inputs["input_ids"], use_cache=True).past_key_values
        found.append([(x.keys.requires_grad, x.values.requires_grad) for x in cache.layers])
    assert found[1] == found[0]
    assert_same(step(models[1], inputs, use_cache=True), step(models[0], inputs, use_cache=True))


def test_per_sample_gradients_and_forward_mode(device):
    ids = batch(device)["input_ids"][:, None]

    def derivatives(model):
        def score(weights, row):
            return torch.func.functional_call(model, weights, row).logits.square().sum()

        weights = {name: x.detach() for name, x in model.named_parameters()}
        per_sample = torch.vmap(torch.func.grad(score), in_dims=(None, 0))(weights, ids)
        return per_sample, torch.func.jvp(lambda w: score(w, ids[0]), (weights,), (weights,))

    stock, fast = pair("BertForSequenceClassification", device, "eager", num_hidden_layers=1)
    assert_same(derivatives(fast), derivatives(stock))


@pytest.mark.slow
def test_a_compiled_fused_loss_follows_a_loss_class_patched_after_the_swap(device, monkeypatch):
    torch.compiler.reset()
    stock, fast = training_pair("BertForMaskedLM", device, fused_loss=True)
    inputs = labelled("BertForMaskedLM", batch(device))
    before = stock(**inputs).loss
    smoothed = lambda: torch.nn.CrossEntropyLoss(label_smoothing=0.5)  # noqa: E731
    monkeypatch.setattr("transformers.models.bert.modeling_bert.CrossEntropyLoss", smoothed)
    loss = torch.compile(fast, backend="eager")(**inputs).loss
    assert_same(loss, stock(**inputs).loss)
    assert not torch.allclose(loss, before)
