"""A callable from which graphs are made."""

from typing import Any


class Module:
    """Subclasses implement `build`, whose signature gives a graph's inputs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must implement build.")
