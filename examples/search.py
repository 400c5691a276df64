"""Embeds texts with sentence-transformers, stock and accelerated, and searches them."""

import argparse
import itertools
import random
import time

from sentence_transformers import SentenceTransformer

import transformer_kernels as tk

PEOPLE = ["A chef", "My neighbour", "The pilot", "A student", "Our doctor", "The farmer"]
EVENTS = [
    "baked sourdough bread with rosemary",
    "repaired the brakes of an old bicycle",
    "watched a meteor shower through a telescope",
    "planted tomatoes and basil in the garden",
    "lost a close game of chess",
    "practised a violin sonata",
    "fixed a memory leak in a web server",
    "swam across a cold mountain lake",
]
DETAILS = ["It rained all day.", "Nobody else was around.", "It took longer than planned."]
QUESTIONS = ["Who is interested in astronomy?", "debugging software", "making music"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=3000)
    count = parser.parse_args().texts
    rng = random.Random(0)
    stories = itertools.islice(itertools.cycle(itertools.product(PEOPLE, EVENTS)), count)
    texts = [
        " ".join([f"{who} {what}.", *rng.choices(DETAILS, k=rng.randint(0, 8))])
        for who, what in stories
    ]

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    embeddings = {}
    for name in ("stock", "accelerated"):
        if name == "accelerated":
            # Mean pooling ignores padded positions, so they need not be computed.
            tk.accelerate(model, skip_padding=True)
        start = time.perf_counter()
        embeddings[name] = model.encode(texts, show_progress_bar=True, convert_to_tensor=True)
        print(f"{name}: {len(texts) / (time.perf_counter() - start):.0f} texts a second")
    print(
        f"Largest difference: {(embeddings['accelerated'] - embeddings['stock']).abs().max():.1e}"
    )

    questions = model.encode(QUESTIONS, convert_to_tensor=True)
    best = model.similarity(questions, embeddings["accelerated"]).argmax(dim=1)
    for question, index in zip(QUESTIONS, best, strict=True):
        print(f"{question:35} -> {texts[index]}")


if __name__ == "__main__":
    main()
