"""Fine-tunes a classifier with the Hugging Face Trainer. The one added line is `tk.accelerate`.

The reviews are generated, and those for testing use adjectives that training never sees.
"""

import argparse
import random
import tempfile

import transformers

import transformer_kernels as tk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ["The film", "This book", "Our hotel", "The soup", "Her new album", "The service"]
ASIDES = [
    "",
    "I went on a Tuesday. ",
    "My sister told me about it, and we talked it over for weeks. ",
]
TRAIN = (
    ["awful", "dull", "poor", "a waste", "terrible"],
    ["great", "lovely", "superb", "a joy", "good"],
)
TEST = (["dreadful", "boring", "horrible"], ["wonderful", "excellent", "brilliant"])


def reviews(tokenizer, adjectives: tuple[list[str], list[str]], count: int) -> list[dict]:
    rng, rows = random.Random(0), []
    for _ in range(count):
        label = rng.randrange(2)
        text = f"{rng.choice(ASIDES)}{rng.choice(THINGS)} was {rng.choice(adjectives[label])}."
        rows.append({**tokenizer(text), "label": label})
    return rows


def accuracy(prediction: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
    tk.accelerate(model)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=32, save_strategy="no"
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=reviews(tokenizer, TRAIN, 2000),
            processing_class=tokenizer,
            compute_metrics=accuracy,
        )
        trainer.train()
        result = trainer.evaluate(reviews(tokenizer, TEST, 200))
    print(f"Accuracy on unseen adjectives: {result['eval_accuracy']:.0%}")


if __name__ == "__main__":
    main()
