"""The heavy parts that few need, which the base install leaves out."""

from importlib.util import find_spec

from dnnlib.errors import UserError


def require(purpose: str, *packages: str) -> None:
    """Each is imported under the name by which it is installed."""
    if missing := [name for name in packages if not find_spec(name)]:
        raise UserError(f"{purpose} needs more than the base install: pip install {' '.join(missing)}")
