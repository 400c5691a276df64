"""Greedy search and sampling, around transformers' own processors, criteria and streamer."""

from typing import Any

import torch
from torch import Tensor
from transformers import MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from .. import private
from .readiness import OWN_STEP, Readiness, cache_name, has_users_code, reads_outputs
from .runner import StepRunner


class _OnItsWay:
    """Copies to the host. Waiting for them does not wait for work that is queued later."""

    def __init__(self, *tensors: Tensor) -> None:
        device, self._copied = tensors[0].device, None
        self._copies = [x.to("cpu", non_blocking=device.type == "cuda") for x in tensors]
        if device.type == "cuda":
            self._copied = torch.cuda.current_stream(device).record_event()

    def arrived(self) -> list[Tensor]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copies


def _chosen(scores: Tensor, samples: bool) -> Tensor:
    """It draws the random numbers that transformers does, so a seed gives the same tokens."""
    if samples:
        return torch.multinomial(scores.softmax(dim=-1), num_samples=1).squeeze(1)
    return scores.argmax(dim=-1)


def _random_state(device: torch.device) -> list[Tensor]:
    own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *own]


def generate(
    model: Any,
    readiness: Readiness,
    kind: Any,
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    kwargs: dict[str, Any],
) -> Any:
    returns_all = config.return_dict_in_generate
    limits = [x for x in criteria if type(x) is MaxLengthCriteria]
    max_length = min((x.max_length for x in limits), default=None)
    all_scores: Any = () if returns_all and config.output_scores else None
    all_logits: Any = () if returns_all and config.output_logits else None
    keeps_cache = returns_all or private.is_users(kwargs[cache_name(kwargs)])
    pads = any(hasattr(x, "eos_token_id") for x in criteria)
    pad = private.pad_token(config).to(input_ids.device) if pads else None
    runs_users_code = has_users_code([*processors, *criteria, streamer])
    ends_by_length = streamer is None and len(limits) == len(criteria)
    going = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)

    before = _random_state(readiness.device) if readiness.is_training else None
    outputs = private.prefill(model, input_ids, config, kwargs)
    refusal = OWN_STEP if reads_outputs(model, outputs, kwargs) else None
    if before is not None and not all(map(torch.equal, before, _random_state(readiness.device))):
        refusal = "it is in training mode and draws random numbers, as dropout does"
    logits, kwargs = outputs.logits, private.next_kwargs(model, outputs, kwargs)
    runner = StepRunner(model, readiness, kwargs, len(input_ids), max_length, kind, refusal)
    del outputs
    # With a pad token that the model lacks, the step after a sequence's end raises in stock.
    knows_pad = pad is None or 0 <= int(pad) < logits.shape[-1]
    runs_ahead = knows_pad and not runs_users_code
    # Nothing may be able to see what the model makes of a finished sequence.
    is_seen = keeps_cache or has_users_code(processors)
    skips = pads and knows_pad and len(input_ids) > 1 and not is_seen
    try:
        while True:
            logits = logits[:, -1].to(input_ids.device, torch.float32, copy=True)
            scores = processors(input_ids, logits)
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
            tokens = _chosen(scores, config.do_sample)
            tokens = tokens if pad is None else torch.where(going, tokens, pad)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=-1)
            going = going & (criteria(input_ids, all_scores) == 0)
            is_last = max_length is not None and input_ids.shape[1] >= max_length
            if not ends_by_length:
                copies = _OnItsWay(tokens, going)
                if runs_ahead and not is_last:
                    runner.run_ahead(input_ids, keeps_cache)
                tokens, going_on_host = copies.arrived()
                if streamer is not None:
                    streamer.put(tokens)
                is_last = is_last or not going_on_host.any()
                if skips and not is_last:
                    runner.skip_finished(going_on_host)
            if is_last:
                break
            logits = runner.next_logits(input_ids, runs_users_code)
    finally:
        runner.end(keeps_cache)
    if streamer is not None:
        streamer.end()
    if not returns_all:
        return input_ids
    fields = {"scores": all_scores, "logits": all_logits, cache_name(kwargs): runner.cache}
    if model.config.is_encoder_decoder:
        return GenerateEncoderDecoderOutput(sequences=input_ids, **fields)
    return GenerateDecoderOnlyOutput(sequences=input_ids, **fields)
