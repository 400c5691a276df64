"""Every use of a private transformers API. tests/test_private_apis.py fails when one moves."""

from collections.abc import Iterator
from typing import Any

from transformers import masking_utils
from transformers.utils import output_capturing

IMPLEMENTATION = "_attn_implementation"
STORED_IMPLEMENTATION = "_attn_implementation_internal"


def implementation(config: Any) -> str:
    return config._attn_implementation or "eager"


def is_collecting() -> bool:
    """Whether hooks gather what the running model's layers return, whoever asked for that."""
    return bool(output_capturing._active_collector.get())


def _cells(function: Any) -> dict[str, Any]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def conditions_of(pattern: Any) -> Iterator[tuple[str, Any]]:
    """All that a mask function asks of a query and a key: each maker's name and argument."""
    if getattr(pattern, "__globals__", None) is not vars(masking_utils):
        yield "unknown", None
        return
    maker, cells = pattern.__qualname__.partition(".")[0], _cells(pattern)
    if maker == "and_masks":
        for part in cells["mask_functions"]:
            yield from conditions_of(part)
    elif maker == "remap_positions_for_packed_sequence":
        # Within a document, positions are as far apart as the tokens are.
        yield from conditions_of(cells["mask_function"])
    else:
        yield maker, next(iter(cells.values()), None)


SAMPLE, NEXT_KWARGS = "_sample", "_update_model_kwargs_for_generation"  # methods of a model


def prefill(model: Any, input_ids: Any, config: Any, kwargs: dict[str, Any]) -> Any:
    """The model's outputs for the prompt."""
    return model._prefill(input_ids, config, kwargs, is_first_iteration=True)


def next_kwargs(model: Any, outputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the cache of `outputs`, and one more token in the masks and the positions."""
    return getattr(model, NEXT_KWARGS)(
        outputs, kwargs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def pad_token(config: Any) -> Any:
    return config._pad_token_tensor


def is_users(cache: Any) -> bool:
    """Whether the caller of `generate` gave this cache."""
    return getattr(cache, "_is_user_defined", False)
