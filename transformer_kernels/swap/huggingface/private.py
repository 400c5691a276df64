"""Every use of a private transformers API. tests/test_private_apis.py fails when one moves."""

from collections.abc import Iterator
from typing import Any

from transformers import masking_utils

IMPLEMENTATION = "_attn_implementation"
STORED_IMPLEMENTATION = "_attn_implementation_internal"


def implementation(config: Any) -> str:
    return config._attn_implementation or "eager"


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
