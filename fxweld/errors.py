"""The errors that are fxweld's own."""


class BuildError(RuntimeError):
    """The CPU kernels could not be built."""


class DeclinedError(RuntimeError):
    """A strict backend, or a user's pass, declined a candidate."""


class UsageError(Exception):
    """A command cannot do what it was asked. The message is one sentence for its user."""
