"""Nested dicts of parameters. The library holds them flat, as `layer.w`, and users see them nested."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from mmljax.core.errors import ModelError
from mmljax.core.typing import PyTree, UserFunction

Path = tuple[str, ...]


class NestedName(str):
    """The flat name of a parameter in a nested dict. A plain name with a dot in it is not nested.

    It keeps its `path` as it passes into a fixed model or a mixture. JAX may swap it for an equal string, so
    paths are read from a model's `params`, and never from the keys of a traced `theta`.
    """

    path: Path

    @classmethod
    def of(cls, path: Path) -> Self:
        name = cls(".".join(path))
        name.path = path
        return name


def path_of(name: str) -> Path:
    return name.path if isinstance(name, NestedName) else (name,)


def _is_branch(name: object, value: object) -> bool:
    return isinstance(name, str) and isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def is_nested(tree: object) -> bool:
    return isinstance(tree, Mapping) and any(_is_branch(*entry) for entry in tree.items())


def _leaves(tree: Mapping[str, Any], above: Path) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if _is_branch(name, value):
            yield from _leaves(value, (*above, *path_of(name)))
        else:
            yield NestedName.of((*above, *path_of(name))) if above else name, value


def flattened(tree: PyTree) -> PyTree:
    """A nested dict with its leaves under their flat names, in order. Anything else is returned as it is."""
    if not is_nested(tree):
        return tree
    flat = {}
    for name, value in _leaves(tree, ()):
        if name in flat:
            raise ModelError(f"Two entries of a nested dict are both called {name!r}. Keep or rename one.")
        flat[name] = value
    return flat


def check_paths(names: Iterable[str]) -> None:
    """Refuse names, gathered from several dicts, that could not all be in one nested dict."""
    paths = [path_of(name) for name in names]
    branches = {path[:depth] for path in paths for depth in range(1, len(path))}
    for path in branches.intersection(paths):
        raise ModelError(f"{'.'.join(path)!r} names both a value and a dict of values. Rename one of them.")


def nested(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Flat values, nested as the parameters with these `names` are. Any other entry stays at the top."""
    paths = {name: path_of(name) for name in names}
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *above, last = paths.get(name, (name,))
        branch = tree
        for key in above:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return tree


class TakesNested:
    """A user's function, whose argument at `place` is a flat `theta` that it is to see nested."""

    def __init__(self, function: UserFunction, names: Iterable[str], place: int = 0) -> None:
        self.function = function
        self.names = tuple(names)
        self.place = place

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(self, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        given = list(arguments)
        if len(given) > self.place:
            given[self.place] = nested(flattened(given[self.place]), self.names)
        return self.function(*given, **keywords)


def taking_nested(function: UserFunction, names: Iterable[str], place: int = 0) -> UserFunction:
    """A user's function as the library calls it, which is the function itself unless these `names` nest."""
    names = tuple(names)
    return TakesNested(function, names, place) if any(len(path_of(name)) > 1 for name in names) else function
