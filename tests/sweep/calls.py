"""The ways in which a model is called. Each returns every tensor that a user could see, by name."""

import inspect
import re

import torch
from torch.utils._pytree import tree_leaves

GENERATING_HEADS = {"causal_lm", "seq_to_seq_causal_lm", "speech_seq_2_seq", "image_text_to_text"}
LANGUAGE_HEADS = GENERATING_HEADS | {"masked_lm"}
_IGNORED = -100


def named_tensors(value, name):
    """Copies, so that a later call cannot change them. It looks inside caches too."""
    if isinstance(value, torch.Tensor):
        return {name: value.detach().clone()}
    if "Cache" in type(value).__name__ or type(value).__module__ == "transformers.cache_utils":
        contents = "layers|cache$|keys|values|states"
        value = {key: x for key, x in vars(value).items() if re.search(contents, key)}
    if isinstance(value, (tuple, list)):
        value = dict(enumerate(value))
    found = {}
    if isinstance(value, dict):
        for key, part in value.items():
            found |= named_tensors(part, f"{name}.{key}")
    return found


def _copy_of(batch, dtype=torch.float32):
    """Some stock models write to their inputs."""
    return {
        name: x.to(dtype if x.is_floating_point() else x.dtype, copy=True)
        for name, x in batch.items()
    }


@torch.no_grad()
def infer(model, batch, dtype=torch.float32, **options):
    """Another dtype converts the model for good."""
    if dtype != torch.float32:
        model.to(dtype)
    return named_tensors(model.eval()(**_copy_of(batch, dtype), **options), "output")


def _labels_for(batch, head):
    if head in LANGUAGE_HEADS and "decoder_input_ids" in batch:
        return {"labels": batch["decoder_input_ids"].clone()}
    if head in LANGUAGE_HEADS or head == "token_classification":
        labels = batch["input_ids"] if head in LANGUAGE_HEADS else batch["input_ids"] % 2
        return {"labels": labels.masked_fill(batch["attention_mask"] == 0, _IGNORED)}
    if head == "ctc":
        return {"labels": torch.tensor([[1, 2], [2, 3], [3, 1]])}
    if head.endswith("classification"):
        return {"labels": torch.tensor([0, 1, 1])}
    return {}


def _loss_of(output):
    if output.get("loss") is not None:
        return output["loss"].sum()
    # A plain mean of a norm's output would have almost no gradient.
    learned = [x for x in tree_leaves(dict(output)) if getattr(x, "requires_grad", False)]
    return sum(x.sin().mean() for x in learned)


def train(model, batch, head, autocast=False, only_loss=False):
    """The outputs, gradients and buffers of one step. The model's buffers are then put back."""
    arguments = _copy_of(batch) | _labels_for(batch, head)
    if "use_cache" in inspect.signature(model.forward).parameters:
        arguments["use_cache"] = False
    buffers = {name: x.clone() for name, x in model.named_buffers()}
    model.train().zero_grad()
    try:
        with torch.autocast("cpu", enabled=autocast):
            output = model(**arguments)
        loss = _loss_of(output)
        loss.backward()
        return (
            named_tensors({"loss": loss} if only_loss else output, "output")
            | named_tensors(dict(model.named_buffers()), "buffer")
            | named_tensors({name: x.grad for name, x in model.named_parameters()}, "gradient")
        )
    finally:
        model.load_state_dict(buffers, strict=False)


def generate(model, batch, **options):
    prompt = {name: x for name, x in _copy_of(batch).items() if name != "decoder_input_ids"}
    greedy = {"do_sample": False, "num_beams": 1, "decoder_start_token_id": 3}
    return named_tensors(model.eval().generate(**prompt, **greedy, **options), "output")
