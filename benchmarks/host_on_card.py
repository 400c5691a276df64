"""What a call costs a GPU's host, timed on the simulated card with Triton's real launcher.

    python -m benchmarks.host_on_card [--profile] [ROW ...]

The time of torch's kernels is taken out, and ours launch on a driver that runs nothing. So the
driver's own cost of a launch is in neither figure, and nothing here says how fast a GPU is. The
models have their real depth but are narrow, so that the stand-in kernels leave the caches warm.
"""

import argparse
import contextlib
import copy
import cProfile
import gc
import os
import pstats
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from tests import card

if __name__ == "__main__" and card.running is None:
    _on_card = ["-m", "tests.card", "--kernels=launcher", "-m", "benchmarks.host_on_card"]
    os.execv(sys.executable, [sys.executable, *_on_card, *sys.argv[1:]])

import torch
import transformers as hf

import transformer_kernels as tk
from tests.card import journal, kernels, native
from transformer_kernels.functional import routing

Call = Callable[[Any], object]
_TOKENS = 20
_NARROW = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64}


def _bert() -> Any:
    config = hf.BertConfig(**_NARROW, num_attention_heads=1)
    return hf.BertForSequenceClassification(config).cuda()


def _llama() -> Any:
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_NARROW, **heads, num_hidden_layers=16)).cuda()


def _batch(rows: int) -> dict[str, Any]:
    ids = torch.randint(5, _NARROW["vocab_size"], (rows, _TOKENS), device="cuda")
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class Row(NamedTuple):
    """Its cost is that of `call` less that of `less`, for each of `count` units."""

    model: Any
    call: Call
    less: Call | None = None
    count: int = 1


def _bert_inference() -> Row:
    inputs = _batch(1)
    return Row(_bert().bfloat16().eval(), torch.inference_mode()(lambda model: model(**inputs)))


def _training(model: Any, inputs: dict[str, Any]) -> Row:
    def step(model: Any) -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()

    return Row(model.train(), step)


def _bert_training() -> Row:
    return _training(_bert(), _batch(2) | {"labels": torch.zeros(2, device="cuda").long()})


def _llama_training() -> Row:
    inputs = _batch(2)
    return _training(_llama(), inputs | {"labels": inputs["input_ids"], "use_cache": False})


def _llama_token() -> Row:
    options = _batch(1) | {"do_sample": False, "pad_token_id": 0, "eos_token_id": None}

    def generate(tokens: int) -> Call:
        return lambda model: model.generate(**options, max_new_tokens=tokens)

    return Row(_llama().bfloat16().eval(), generate(18), generate(8), count=10)


# Each with its target for stock's time over ours.
ROWS = {
    "bert-inference": (_bert_inference, 2.0),
    "bert-training": (_bert_training, 1.5),
    "llama-training": (_llama_training, 1.5),
    "llama-token": (_llama_token, 4.0),
}


@contextlib.contextmanager
def _only_host_work() -> Iterator[None]:
    feed_forward = routing.ROUTES["default"]["feed_forward"]
    native.library().set_poison(False)
    with (
        kernels.launches_only(),
        # The batches of training then take the routes of real ones, and the short call does not.
        mock.patch.dict(feed_forward, dict.fromkeys(feed_forward, _TOKENS + 1)),
    ):
        yield


def _seconds(call: Call, model: Any) -> float:
    start = journal.host_seconds()
    call(model)
    return journal.host_seconds() - start


def _launches(call: Call, model: Any) -> int:
    with journal.recording() as entries:
        call(model)
    return len(entries.names("op", "triton"))


def _measure(row: Row, models: list[Any], repeats: int) -> list[tuple[float, float]]:
    """Each model's least milliseconds and its launches. The models take turns."""
    calls = [row.call, row.less or (lambda model: None)]
    turns = [(call, model) for model in models for call in calls]
    for call, model in turns * 3:
        call(model)
    gc.collect()
    rounds = [[_seconds(*turn) for turn in turns] for _ in range(repeats)]
    least = iter(1e3 * min(times) for times in zip(*rounds, strict=True))
    launches = (_launches(*turn) for turn in turns)
    return [tuple((next(x) - next(x)) / row.count for x in (least, launches)) for _ in models]


def _profile(row: Row, model: Any, repeats: int) -> None:
    profile = cProfile.Profile(journal.host_seconds)
    with torch.autograd.set_multithreading_enabled(False), profile:  # it sees only this thread
        for _ in range(repeats):
            row.call(model)
    pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--profile", action="store_true", help="also show where our time goes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    print(f"{'':16}{'stock ms':>10}{'ours ms':>10}{'ratio':>8}{'target':>8}{'launches':>14}")
    with _only_host_work():
        for name in options.rows or ROWS:
            make, target = ROWS[name]
            row = make()
            fast = tk.accelerate(copy.deepcopy(row.model), cuda_graphs=False)
            (stock, before), (ours, after) = _measure(row, [row.model, fast], options.repeats)
            print(
                f"{name:16}{stock:10.2f}{ours:10.2f}{stock / ours:7.2f}x{target:7.1f}x"
                f"{f'{before:.0f} -> {after:.0f}':>14}{'  missed' * (stock / ours < target)}",
                flush=True,
            )
            if options.profile:
                _profile(row, fast, options.repeats)


if __name__ == "__main__":
    main()
