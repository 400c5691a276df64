"""The options of `transformer-kernels tune`, and its run."""

import argparse


def add_options(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    raise NotImplementedError
