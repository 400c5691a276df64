"""What nvcc made of csrc/cuda, read from the extension itself."""

import re
from pathlib import Path

import pytest

import transformer_kernels as tk
from transformer_kernels.backends import extension

from ..support.offline import cuobjdump, parse_listing

pytestmark = pytest.mark.skipif(not extension.CUDA_ARCHITECTURES, reason="built without nvcc")


@pytest.fixture(scope="module")
def listings():
    library = Path(tk.__file__).with_name("_ops.so")
    usages = re.findall(r"Function (\S+):\n(.*)", cuobjdump("-res-usage", library))
    bodies = cuobjdump("-sass", library).split("Function : ")[1:]
    return [
        (name, parse_listing(usage, body))
        for (name, usage), body in zip(usages, bodies, strict=True)
    ]


def test_no_kernel_spills(listings):
    assert listings
    assert [name for name, listing in listings if listing.stack_bytes] == []


def test_packed_kernels_use_16_byte_accesses_only(listings):
    packed = [listing for name, listing in listings if "Lb1E" in name]
    assert packed
    for listing in packed:
        assert listing.count(r"LDG\..*128") > 0
        assert listing.count(r"LDG") - listing.count(r"LDG\..*128") <= 1  # the dropout seed
        assert listing.count(r"STG\..*128") == listing.count(r"STG") > 0
