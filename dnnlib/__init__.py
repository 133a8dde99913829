"""Small helpers that import nothing heavy, so that `--help` answers at once."""

from dnnlib.errors import UserError
from dnnlib.paths import atomic_path, cache_dir
from dnnlib.util import EasyDict, construct_class_by_name, get_obj_by_name

__all__ = ["EasyDict", "UserError", "atomic_path", "cache_dir", "construct_class_by_name", "get_obj_by_name"]
