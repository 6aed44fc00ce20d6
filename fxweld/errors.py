"""The errors that are fxweld's own."""


class BuildError(RuntimeError):
    """The CPU kernels could not be built."""


class DeclinedError(RuntimeError):
    """A strict backend, or a user's pass, declined a candidate."""


class UsageError(Exception):
    """A command cannot do what it was asked. The message is one sentence for its user."""


def summary(error: BaseException) -> str:
    """One line. Triton and Dynamo wrap an error in others, and end its message with the cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {' ... '.join(lines[:1] + lines[1:][-1:])}"
