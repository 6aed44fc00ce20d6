"""A stand-in for a layer's index, which shows whether the layer's code depends on it."""

from collections.abc import Callable

from fxweld.engine.program import mapped


class LayerIndex:
    """It acts as its int, and calls `on_read` whenever it does."""

    def __init__(self, index: int, on_read: Callable[[], None]) -> None:
        self.index, self._on_read = index, on_read

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __getattr__(self, name: str) -> object:
        return getattr(resolved(self), name)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        return func(*mapped(resolved, args), **mapped(resolved, kwargs or {}))


def resolved(argument: object) -> object:
    """The int that a stand-in is read as. Anything else stays as it is."""
    if type(argument) is not LayerIndex:
        return argument
    argument._on_read()
    return argument.index


def _forwarding(name: str) -> Callable[..., object]:
    def method(*args: object) -> object:
        first, *rest = map(resolved, args)
        # An int leaves arithmetic and comparisons with a float to the float.
        is_mixed = any(isinstance(each, float) for each in rest) and hasattr(float, name)
        return getattr(float(first) if is_mixed else first, name)(*rest)  # type: ignore[arg-type]

    return method


for _name in vars(int).keys() - {"__new__", "__getattribute__", "__doc__", "__getnewargs__"}:
    if _name.startswith("__"):
        setattr(LayerIndex, _name, _forwarding(_name))
