"""Workloads, timing and tables, shared by the `bench` command and benchmarks/."""
