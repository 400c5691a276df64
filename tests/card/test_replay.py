"""A layer's direct launches, by address, give the bits that its ops give."""

from unittest import mock

import pytest
import torch

from transformer_kernels.backends import launches
from transformer_kernels.engine.runtime import replay
from transformer_kernels.functional import self_check

from ..support.models import assert_same, batch, labelled, pair
from . import journal, kernels


def trained(model, inputs):
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model.train()(**inputs).loss
    loss.backward()
    return loss, [x.grad for x in model.parameters()]


def generated(model, inputs):
    options = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    return model.eval().generate(inputs["input_ids"], max_new_tokens=5, **options).logits


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("BertForMaskedLM", trained),
        ("LlamaForCausalLM", trained),
        ("LlamaForCausalLM", generated),
    ],
)
@pytest.mark.slow
@pytest.mark.card(kernels="interpreter")
def test_direct_launches_give_the_bits_of_the_ops(name, run, monkeypatch):
    from transformer_kernels.backends.triton import replay as launcher

    fast, started, on_gpu = pair(name, "cuda")[1], [], launches.on_gpu

    def counting(*launch):
        start = on_gpu(*launch)
        return lambda *args: started.append(1) or start(*args)

    monkeypatch.setattr(launches, "on_gpu", counting)
    monkeypatch.setattr(self_check, "is_needed", lambda x: False)
    inputs = labelled(name, batch("cuda", lengths=(7, 3)))
    with mock.patch.object(replay.direct, "layout_of", lambda *_: None):
        expected = [run(fast, inputs) for _ in range(2)][-1]
    replay.forget()
    try:
        with kernels.replayable():
            ours = run(fast, inputs)
    finally:
        replay.forget(), launcher.forget()
    assert len(started) >= 2
    assert_same(ours, expected, rtol=0, atol=0)


def test_a_recording_follows_cublas_settings(request):
    """With `allow_fp16_accumulation`, the products that were recorded without it would raise."""
    fast, inputs = pair("BertForMaskedLM", "cuda")[1].train(), batch("cuda", padding="none")
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(matmul, "allow_fp16_accumulation", False))
    for allows in (False, False, True):
        matmul.allow_fp16_accumulation = allows
        with torch.autocast("cuda", torch.half):
            loss = fast(**inputs, labels=inputs["input_ids"]).loss
        loss.backward()
        assert all(x.grad.isfinite().all() for x in fast.parameters())


@pytest.mark.card(kernels="launcher")
def test_direct_launches_go_to_the_models_device():
    fast, inputs = pair("LlamaForCausalLM", "cuda:1")[1], batch("cuda:1")
    with kernels.launches_only(), journal.recording() as entries:
        for _ in range(2):
            fast.generate(**inputs, max_new_tokens=4, eos_token_id=None)
    assert {entry.device for entry in entries if entry.kind == "triton"} == {1}
