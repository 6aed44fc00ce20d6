"""The JSON objects of a checkpoint. An error names the file, the setting and the cause."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

_REQUIRED = object()


class Settings:
    """A JSON object in a file."""

    def __init__(self, values: object, file: str, path: str = "") -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{file}: {path.rstrip('.') or 'its content'} must be an object.")
        self.values, self.file, self.path = values, file, path

    def where(self, key: str) -> str:
        return f"{self.file}: {self.path}{key}"

    def fail(self, key: str, cause: str) -> NoReturn:
        raise ValueError(f"{self.where(key)} {cause}.")

    def get(self, key: str, allowed: type | Collection[object], default: object = _REQUIRED) -> Any:
        """`allowed` is a type, or the values that we support. null counts as absent.

        As in the formats' own readers, the case of a word that names a choice does not matter.
        """
        found = self.values.get(key)
        if found is None:
            return self.fail(key, "is missing") if default is _REQUIRED else default
        if isinstance(allowed, type):
            if not isinstance(found, allowed):
                self.fail(key, f"is {found!r}, and must be of type {allowed.__name__}")
            return found
        choice = found.lower() if isinstance(found, str) else found
        if not any(choice == each and type(choice) is type(each) for each in allowed):
            self.fail(key, f"is {found!r}, and fxweld supports {', '.join(map(repr, allowed))}")
        return choice

    def pattern(self, key: str, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            self.fail(key, f"holds {text!r}, which is no regular expression: {error}")

    def within(self, key: str) -> "Settings":
        return Settings(self.get(key, dict), self.file, f"{self.path}{key}.")

    def refuse(self, *keys: str) -> None:
        """Refuses any of these keys that is set, since it would change what the weights mean."""
        for key in keys:
            if self.values.get(key):
                self.fail(key, "is set, and fxweld does not support it")

    def leaves(self) -> Iterator[tuple[str, object]]:
        """Yields every nested value with its path. A list's items have the list's path."""
        pending: list[tuple[str, object]] = list(self.values.items())
        for path, value in pending:
            if isinstance(value, dict):
                pending += ((f"{path}.{key}", each) for key, each in value.items())
            elif isinstance(value, list):
                pending += ((path, each) for each in value)
            else:
                yield path, value

    def suspects(self, is_suspect: Callable[[str, object], bool]) -> str:
        """Lists a few of the settings that may be at fault, for the end of a message."""
        found = {path: value for path, value in self.leaves() if is_suspect(path, value)}
        listed = ", ".join(f"{path} is {value!r}" for path, value in list(found.items())[:4])
        return f" ({listed})" if found else ""


class Merged(Settings):
    """Merges objects that describe one thing. A setting comes from the first that has it."""

    def __init__(self, sources: Sequence[Settings]) -> None:
        pairs = (pair for source in reversed(sources) for pair in source.values.items())
        values = {key: value for key, value in pairs if value is not None}
        super().__init__(values, sources[0].file, sources[0].path)
        self.sources = sources

    def _source_of(self, key: str) -> Settings:
        holders = (source for source in self.sources if source.values.get(key) is not None)
        return next(holders, self.sources[0])

    def where(self, key: str) -> str:
        return self._source_of(key).where(key)

    def within(self, key: str) -> Settings:
        return self._source_of(key).within(key)

    def refuse(self, *keys: str) -> None:
        for source in self.sources:
            source.refuse(*keys)
