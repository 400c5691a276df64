"""The tools that people train with: Trainer, PEFT, DDP and FSDP2."""

import copy

import peft
import pytest
import torch
import transformers

import transformer_kernels as tk

from ..support.models import NO_DROPOUT, Kernels, assert_same, batch, labelled, tiny
from ..support.ranks import on_two_ranks
from .test_training import native_step, step


@pytest.mark.parametrize(
    ("name", "options"),
    [("BertForSequenceClassification", {}), ("GPT2LMHeadModel", {"fused_loss": True})],
)
def test_trainer(tmp_path, name, options):
    stock = tiny(name, **NO_DROPOUT)
    fast = tk.accelerate(copy.deepcopy(stock), **options)
    rows = labelled(name, batch(lengths=range(5, 21)))
    data = [{key: x[i] for key, x in rows.items()} | {"unused": "text"} for i in range(16)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=4,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        disable_tqdm=True,
    )
    losses = []
    with Kernels() as kernels:
        for model in (stock, fast):
            trainer = transformers.Trainer(model, arguments, train_dataset=data)
            losses.append([trainer.train().training_loss, trainer.evaluate(data)["eval_loss"]])
    assert kernels.calls["feed_forward_backward"] == 4 * 2 * 2
    assert_same(losses[1], losses[0])
    assert_same(
        type(stock).from_pretrained(tmp_path / "checkpoint-4").state_dict(), stock.state_dict()
    )


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("name", "task", "targets"),
    [
        ("BertForSequenceClassification", "SEQ_CLS", ["query", "value"]),
        ("RobertaForSequenceClassification", "SEQ_CLS", "all-linear"),
        ("GPT2LMHeadModel", "CAUSAL_LM", ["c_attn", "c_fc"]),
    ],
)
def test_lora(device, name, task, targets, order):
    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type=task, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    base, options = tiny(name, device, **NO_DROPOUT).train(), {"fused_loss": "GPT2" in name}
    stock = adapt(copy.deepcopy(base))
    fast = (
        tk.accelerate(adapt(base), **options)
        if order == "before"
        else adapt(tk.accelerate(base, **options))
    )
    inputs = labelled(name, batch(device))
    ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs))
    assert any("lora_A" in key for key in ours)
    assert kernels[
        "linear_cross_entropy_forward" if "GPT2" in name else "packed_attention_backward"
    ]


def test_ddp_and_fsdp2_on_two_ranks():
    assert on_two_ranks("-m", "tests.swap.two_ranks").count("matches") == 2 * 2 * 4


def test_tensor_parallelism_on_two_ranks(tmp_path):
    assert on_two_ranks("-m", "tests.swap.tensor_parallel", tmp_path).count("matches") == 2 * 6


def losses_of_training(name, accelerated, dropout, seed, steps):
    """The task is to count upwards, from a random start."""
    torch.manual_seed(0)
    model = tiny(name, initializer_range=0.1, **({} if dropout else NO_DROPOUT)).train()
    if accelerated:
        tk.accelerate(model, fused_loss=True)
    # With a smaller eps, training is chaotic: stock eager and SDPA part ways within 200 steps.
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3, eps=1e-4)
    data = torch.Generator().manual_seed(0)
    torch.manual_seed(seed)
    losses = []
    for _ in range(steps):
        ids = 3 + (torch.randint(20, (16, 1), generator=data) + torch.arange(12)) % 20
        real = torch.arange(12) < torch.randint(6, 13, (16, 1), generator=data)
        hidden = real & (torch.rand(ids.shape, generator=data) < 0.3)
        inputs = ids.masked_fill(hidden, 2) if "Masked" in name else ids
        labels = ids.masked_fill(~(hidden if "Masked" in name else real), -100)
        loss = model(inputs, attention_mask=real.long(), labels=labels).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize(
    "name", ["BertForMaskedLM", pytest.param("GPT2LMHeadModel", marks=pytest.mark.slow)]
)
def test_200_steps_follow_the_stock_curve(name):
    stock, ours = (losses_of_training(name, fast, False, 0, 200) for fast in (False, True))
    assert stock[-10:].mean() < 0.5 * stock[:10].mean()
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel"])
def test_with_dropout_training_ends_within_the_spread_between_seeds(name):
    stock, ours = (
        torch.stack(
            [losses_of_training(name, fast, True, seed, 200)[-20:].mean() for seed in range(n)]
        )
        for fast, n in ((False, 6), (True, 3))
    )
    assert stock.min() <= ours.median() <= stock.max(), (stock, ours)
