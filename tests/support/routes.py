"""The CPU's routes of other processors."""

from transformer_kernels.functional import routing
from transformer_kernels.functional.cpu_routes import CpuRoutes, guesses


def leave_to_torch(monkeypatch, dtype, ops=("attention", "linear", "feed_forward")):
    routes = CpuRoutes(guesses(dict.fromkeys(ops, (dtype,))))
    monkeypatch.setattr(routing, "CPU_ROUTES", routes)
