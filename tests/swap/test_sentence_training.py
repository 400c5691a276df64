"""sentence-transformers' trainer skips padding for as long as only its own losses can look."""

import pytest
import torch

import transformer_kernels as tk
from benchmarks import trainers

from ..support.accuracy import assert_accurate
from ..support.models import NO_DROPOUT, Kernels, assert_same, plans_run, tiny
from .test_skip_padding import packs
from .test_trl import trained

pytestmark = pytest.mark.slow
SETTINGS = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0.0}


@pytest.fixture(autouse=True)
def losses():
    pytest.importorskip("datasets")
    return pytest.importorskip("sentence_transformers.sentence_transformer.losses")


def run(folder, accelerated, loss=None, pooling="mean", prepare=lambda trainer: None, **settings):
    """Returns each step's gradients, and how many layers went backward on packed tokens."""
    torch.manual_seed(0)
    model = trainers.sentence_model(tiny("BertModel", **NO_DROPOUT), folder, pooling)
    model = tk.accelerate(model) if accelerated else model
    trainer = trainers.sentence_trainer(model, (4, 9, 17), folder, loss, **SETTINGS | settings)
    prepare(trainer)
    with Kernels() as kernels:
        return trained(trainer)[0], kernels.calls["packed_attention_backward"]


def check(folder, **options):
    gradients, packed = run(folder, True, **options)
    assert_same(gradients, run(folder, False, **options)[0], atol=1e-4)
    return packed


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_training_skips_padding_and_follows_stock(tmp_path, pooling):
    assert check(tmp_path, pooling=pooling) == 3 * 2 * 2  # steps, columns and layers


def test_a_loss_around_another(tmp_path, losses):
    def loss(model):
        return losses.MatryoshkaLoss(model, losses.MultipleNegativesRankingLoss(model), [32, 8])

    assert check(tmp_path, loss=loss) == 12


def test_under_autocast_and_then_in_encode(tmp_path):
    kept = []
    (ours, packed), (theirs, _) = (
        run(tmp_path, x, prepare=kept.append, bf16=True, learning_rate=0.0) for x in (True, False)
    )
    exact, _ = run(tmp_path, False, learning_rate=0.0)
    assert packed == 12
    assert_accurate(ours[0].bfloat16(), theirs[0].bfloat16(), exact[0].double())
    with plans_run() as ran:
        kept[0].model.encode(["w3 w4 w5 w6", "w7"])
    assert packs(ran)


def of_all_tokens(loss, features):
    return loss + features[0]["token_embeddings"].pow(3).mean()


def test_a_users_loss_gets_the_padded_positions(tmp_path, losses):
    class Loss(losses.MultipleNegativesRankingLoss):
        def forward(self, features, labels):
            return of_all_tokens(super().forward(features, labels), features)

    assert check(tmp_path, loss=Loss) == 0


def test_so_does_a_hook_on_the_loss(tmp_path):
    def prepare(trainer):
        trainer.loss.register_forward_hook(lambda _, args, loss: of_all_tokens(loss, args[0]))

    assert check(tmp_path, prepare=prepare) == 0


def test_so_does_a_trainer_that_keeps_the_features(tmp_path):
    def prepare(trainer):
        collect = trainer.collect_features
        trainer.collect_features = lambda inputs: collect(inputs)

    assert check(tmp_path, prepare=prepare) == 0


@pytest.mark.parametrize("name", ["cached", "adaptive layers"])
def test_losses_that_run_twice_or_read_every_layer_keep_the_padding(tmp_path, losses, name):
    def loss(model):
        if name == "cached":
            return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
        return losses.AdaptiveLayerLoss(model, losses.MultipleNegativesRankingLoss(model))

    assert check(tmp_path, loss=loss) == 0
