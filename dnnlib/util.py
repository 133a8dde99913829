"""The helpers that scripts and pickles written for NVIDIA's code look for under this name."""

import pkgutil
from pathlib import Path
from typing import Any, BinaryIO


class EasyDict(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def get_obj_by_name(name: str) -> Any:
    """Import `package.module.attribute`. The name must be one of Frugan's own, never just a file's."""
    return pkgutil.resolve_name(name)


def construct_class_by_name(*args: Any, class_name: str, **kwargs: Any) -> Any:
    return get_obj_by_name(class_name)(*args, **kwargs)


def open_url(url: str | Path) -> BinaryIO:
    """Open a local file, or the cached download of a web address, for reading."""
    from dnnlib.download import local_path  # Here, since it needs more than the standard library.

    return local_path(url).open("rb")
