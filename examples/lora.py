"""Teaches a small language model a format with LoRA. The loss is fused, and padding is skipped.

It learns to answer with a line of JSON, and is then asked about people that it never saw.
"""

import argparse
import json
import random
import tempfile

import peft
import transformers

import transformer_kernels as tk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAIN = (
    ["Anna", "Omar", "Li", "Grace", "Pavel", "Sofia", "Tom", "Priya"],
    ["Paris", "Cairo", "Lima", "Oslo", "Seoul", "Boston", "Nairobi"],
)
TEST = [("Maria", "Vienna"), ("Ken", "Sydney"), ("Leila", "Toronto")]
SENTENCES = [
    "{} lives in {}.",
    "After many years at sea, {} finally settled down in {}.",
    "Last spring {} moved to {} and has not looked back since.",
]


def example(tokenizer, rng: random.Random) -> dict[str, list[int]]:
    name, city = map(rng.choice, TRAIN)
    prompt = tokenizer(rng.choice(SENTENCES).format(name, city) + "\n").input_ids
    answer = tokenizer(json.dumps({"name": name, "city": city}) + tokenizer.eos_token).input_ids
    # Only the answer is learnt, and the fused loss computes no logits for the rest.
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16)
    model = tk.accelerate(peft.get_peft_model(base, config), fused_loss=True)

    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, learning_rate=1e-3, save_strategy="no", logging_steps=10
        )
        transformers.Trainer(
            model,
            arguments,
            train_dataset=[example(tokenizer, rng) for _ in range(500)],
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        ).train()
    print(tk.explain(model))

    for name, city in TEST:
        sentence = f"These days {name} works as a nurse in {city}."
        prompt = tokenizer(sentence + "\n", return_tensors="pt").to(model.device)
        tokens = model.eval().generate(**prompt, max_new_tokens=20, use_cache=True)
        answer = tokenizer.decode(tokens[0, prompt.input_ids.size(1) :], skip_special_tokens=True)
        print(f"{sentence} -> {answer}")


if __name__ == "__main__":
    main()
