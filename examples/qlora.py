"""Fine-tunes a small language model with QLoRA and TRL. Its weights stay in 4 bits throughout.

It learns to answer with a line of JSON, and is then asked about people that it never saw.
"""

import argparse
import itertools
import json
import tempfile

import datasets
import peft
import torch
import transformers
import trl

import transformer_kernels as tk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Anna", "Omar", "Li", "Grace", "Pavel", "Sofia", "Tom", "Priya"]
CITIES = ["Paris", "Cairo", "Lima", "Oslo", "Seoul", "Boston", "Nairobi"]
SENTENCES = ["{} lives in {}.\n", "Last spring {} moved to {} and has not looked back since.\n"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps

    transformers.set_seed(0)
    on_gpu = torch.cuda.is_available()  # many CPUs have no bfloat16 instructions
    dtype = torch.bfloat16 if on_gpu else torch.float32
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=dtype, quantization_config=four_bits
    )
    rows = [
        {"prompt": text.format(name, city), "completion": json.dumps({"name": name, "city": city})}
        for text, name, city in itertools.product(SENTENCES, NAMES, CITIES)
    ]
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            tk.accelerate(base),
            trl.SFTConfig(
                folder, max_steps=steps, learning_rate=1e-3, bf16=on_gpu, save_strategy="no"
            ),
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(
                task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16
            ),
        )
        trainer.train()
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    print(tk.explain(model))

    for name, city in [("Maria", "Vienna"), ("Ken", "Sydney")]:
        sentence = f"These days {name} works as a nurse in {city}."
        prompt = tokenizer(sentence + "\n", return_tensors="pt").to(model.device)
        tokens = model.generate(**prompt, max_new_tokens=20, use_cache=True)
        answer = tokenizer.decode(tokens[0, prompt.input_ids.size(1) :], skip_special_tokens=True)
        print(f"{sentence} -> {answer}")


if __name__ == "__main__":
    main()
