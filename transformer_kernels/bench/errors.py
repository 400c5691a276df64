"""Failures that the command reports in one line."""


class LoadError(ValueError):
    """A model or a batch that cannot be used. Its message is one line, for the user."""


def first_line(error: BaseException) -> str:
    """With the next, if that one only leads up to it."""
    first, *rest = [line.strip() for line in str(error).strip().splitlines()] or [repr(error)]
    return f"{first} {rest[0]}" if first.endswith(":") and rest else first
