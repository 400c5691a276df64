"""The trainers of TRL and sentence-transformers with their defaults, on texts that are made up.

The suite times them, and the tests compare them with stock.
"""

import random
from collections.abc import Sequence
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

_SPECIAL = {"unk_token": "w0", "pad_token": "w1", "eos_token": "w2"}


def tokenizer_of(vocabulary: int) -> Any:
    """A word is a token, so a text's length is known."""
    words = Tokenizer(models.WordLevel({f"w{x}": x for x in range(vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words)
    # Added as special tokens, they would also be found inside longer words.
    special = {name: hf.AddedToken(x, single_word=True) for name, x in _SPECIAL.items()}
    tokenizer.add_special_tokens(special)
    return tokenizer


def _data(vocabulary: int, **lengths: Sequence[int]) -> Any:
    from datasets import Dataset

    draw = random.Random(0)

    def text(length: int) -> str:
        return "".join(f"w{draw.randrange(3, vocabulary)} " for _ in range(length))

    return Dataset.from_dict({name: [*map(text, own)] for name, own in lengths.items()})


def _settings(folder: Any, batch: int) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": batch,
        "use_cpu": not torch.cuda.is_available(),
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def share_of_even_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(x % 2 == 0 for x in ids) / len(ids) for ids in completion_ids]


def trl_trainer(
    kind: str, model: Any, lengths: Sequence[int], folder: Any, lora: bool = True, **settings: Any
) -> Any:
    """`kind` is SFT, DPO or GRPO. Each step takes a text, a pair or a prompt of each length."""
    import peft
    import trl

    vocabulary, batch, extra = model.config.vocab_size, len(lengths), {}
    if kind == "SFT":
        data = _data(vocabulary, text=lengths)
    elif kind == "DPO":
        answers = [x - min(lengths) // 2 for x in lengths]
        prompts = [min(lengths) // 2] * batch
        data = _data(vocabulary, prompt=prompts, chosen=answers, rejected=answers[::-1])
    else:
        data, extra = _data(vocabulary, prompt=lengths), {"reward_funcs": share_of_even_tokens}
        batch *= settings["num_generations"]
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(**_settings(folder, batch) | settings),
        train_dataset=data,
        processing_class=tokenizer_of(vocabulary),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if lora else None,
        **extra,
    )


def sentence_model(body: Any, folder: Any, pooling: str = "mean") -> Any:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    body.save_pretrained(folder)
    tokenizer_of(body.config.vocab_size).save_pretrained(folder)
    return SentenceTransformer(
        modules=[Transformer(str(folder)), Pooling(body.config.hidden_size, pooling)]
    )


def sentence_trainer(
    model: Any, lengths: Sequence[int], folder: Any, loss: Any = None, **settings: Any
) -> Any:
    """Each step takes a passage of each length, and a query that is a quarter as long."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    queries = [max(x // 4, 1) for x in lengths]
    return st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(**_settings(folder, len(lengths)) | settings),
        _data(len(model.tokenizer), anchor=queries, positive=lengths),
        loss=(loss or MultipleNegativesRankingLoss)(model),
    )
