"""The arguments of `torch.compile` that choose our backend."""

import importlib.metadata

import torch

from transformer_kernels.engine.dynamo.backend import backend

WITH_INDUCTOR = {"backend": "transformer_kernels"}
WITHOUT_INDUCTOR = WITH_INDUCTOR | {"options": {"inductor": False}}

# `make test-oldest` and `make gpu-check` import the checkout, and so have no entry point.
_KNOWN = importlib.metadata.entry_points(group="torch_dynamo_backends").names
IS_INSTALLED = WITH_INDUCTOR["backend"] in _KNOWN
if not IS_INSTALLED:
    torch._dynamo.register_backend(backend)
