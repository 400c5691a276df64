"""Trains a small translator twice, on the reference ops and on the fused ones.

The sentence pairs are generated: English noun phrases and verbs, in French word order and with
French agreement. Both runs start from the same weights and see the same batches.
"""

import argparse
import random
import time

import matplotlib.pyplot as plt
import torch
from tqdm import tqdm

import transformer_kernels as tk

NOUNS = [("cat", "chat", 0), ("dog", "chien", 0), ("horse", "cheval", 0), ("wolf", "loup", 0)]
NOUNS += [("cow", "vache", 1), ("mouse", "souris", 1), ("goat", "chèvre", 1), ("hen", "poule", 1)]
# Each has its two genders, and says whether it comes before the noun.
ADJECTIVES = [("small", "petit", "petite", True), ("big", "grand", "grande", True)]
ADJECTIVES += [("black", "noir", "noire", False), ("white", "blanc", "blanche", False)]
ADJECTIVES += [("grey", "gris", "grise", False), ("slow", "lent", "lente", False)]
ARTICLES = [("the", "le", "la"), ("a", "un", "une"), ("my", "mon", "ma")]
VERBS = [("sees", "voit"), ("follows", "suit"), ("likes", "aime"), ("finds", "trouve")]

_ENTRIES = NOUNS + ADJECTIVES + ARTICLES + VERBS
WORDS = ["<pad>", "<start>", "<end>"]
WORDS += sorted({word for entry in _ENTRIES for word in entry if isinstance(word, str)})
START, END = 1, 2


def noun_phrase(rng: random.Random) -> tuple[list[str], list[str]]:
    noun, french_noun, gender = rng.choice(NOUNS)
    article, adjectives = rng.choice(ARTICLES), rng.sample(ADJECTIVES, rng.randint(0, 2))
    before, after = ([a[1 + gender] for a in adjectives if a[3] == side] for side in (True, False))
    english = [article[0], *(a[0] for a in adjectives), noun]
    return english, [article[1 + gender], *before, french_noun, *after]


def make_batch(rng: random.Random, size: int) -> list[torch.Tensor]:
    sources, targets = [], []
    for _ in range(size):
        subject, verb, thing = noun_phrase(rng), rng.choice(VERBS), noun_phrase(rng)
        sources.append([*subject[0], verb[0], *thing[0]])
        targets.append(["<start>", *subject[1], verb[1], *thing[1], "<end>"])
    ids = [
        [torch.tensor([*map(WORDS.index, words)]) for words in side] for side in (sources, targets)
    ]
    return [torch.nn.utils.rnn.pad_sequence(side, batch_first=True) for side in ids]


def train(name: str, ops: object, steps: int) -> tuple[tk.reference.Transformer, list[float]]:
    torch.manual_seed(0)
    layers = {"encoder_layers": 2, "decoder_layers": 2}
    config = tk.reference.TransformerConfig(
        len(WORDS), 128, 4, 512, **layers, dropout=0, pre_norm=True
    )
    model = tk.reference.Transformer(config, ops)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=steps)
    rng, losses, start = random.Random(0), [], time.perf_counter()
    for _ in tqdm(range(steps), desc=name):
        loss = model.loss(*make_batch(rng, 64))
        loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    print(f"{name}: final loss {losses[-1]:.4f} in {time.perf_counter() - start:.0f} s")
    return model.eval(), losses


def text(tokens: torch.Tensor) -> str:
    return " ".join(WORDS[token] for token in tokens if token > END)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", default="translate-loss.png")
    arguments = parser.parse_args()

    for name, ops, style in (("reference", None, "-"), ("fused", tk.functional, ":")):
        model, losses = train(name, ops, arguments.steps)
        plt.semilogy(losses, style, label=name)
    plt.xlabel("step")
    plt.ylabel("loss")
    plt.legend()
    plt.savefig(arguments.plot)
    print(f"The loss curves are in {arguments.plot}")

    sources, targets = make_batch(random.Random(1), 100)
    outputs = model.greedy_decode(sources, targets[:, :1], END, max_new_tokens=12)
    for source, output in zip(sources[:5], outputs, strict=False):
        print(f"{text(source):50} -> {text(output)}")
    right = sum(
        text(output) == text(target) for output, target in zip(outputs, targets, strict=True)
    )
    print(f"{right} of 100 new sentences are translated exactly")


if __name__ == "__main__":
    main()
