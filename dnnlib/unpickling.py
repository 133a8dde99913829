"""Unpickle data. No code of the file runs, and it gets no more memory or time than its size justifies."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

MAX_OPERATIONS = 1_000_000  # NVIDIA's largest pickles have under a tenth of this.
MAX_KEY_LENGTH = 1000
COPIES = 4  # How often a file's bytes may be handed to stand-ins. The memo could repeat them for ever.

Resolver = Callable[[str, str], Callable[..., Any]]


class Inert:
    """Stands in for an object that is not needed, or whose arguments and state are all that is."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args


class Unpickler(pickle._Unpickler):
    """`resolve(module, name)` gives the stand-in for each name in the pickle, or raises.

    This is pickle's Python version, since the C one cannot be limited: it sizes its memo by an index in the
    file, and hashes whatever the file uses as a key, which for nested tuples takes exponential time.
    """

    stack: list[Any]

    def __init__(self, file: IO[bytes], size: int, resolve: Resolver, encoding: str = "latin1") -> None:
        super().__init__(file, encoding=encoding)
        self._resolve, self._bytes_left, self._operations = resolve, COPIES * size, 0
        self.dispatch = {  # type: ignore[misc]
            code: partial(Unpickler._guarded, step=step, keys=KEYS.get(code, slice(0)))
            for code, step in (pickle._Unpickler.dispatch | REPLACED).items()
        }

    def find_class(self, module: str, name: str) -> Any:
        if len(module) + len(name) > MAX_KEY_LENGTH:
            raise ValueError("a name is too long")
        return partial(self._call, self._resolve(module, name))

    def spend(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise ValueError("it describes more data than it holds")

    def _call(self, stand_in: Callable[..., Any], *args: Any) -> Any:
        self.spend(len(args) + sum(len(arg) for arg in args if isinstance(arg, bytes | list | tuple)))
        return stand_in(*args)

    def _guarded(self, step: Callable[[Any], None], keys: slice) -> None:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise ValueError(f"it has more than {MAX_OPERATIONS:,} operations")
        require_keys(self.stack[keys])
        step(self)

    def _build(self) -> None:
        """Unlike pickle's own, this sets no attribute that the file names."""
        state = self.stack.pop()
        if isinstance(self.stack[-1], Inert):
            self.stack[-1].state = state

    def _bytearray(self) -> None:
        """pickle's own fills the announced length with zeros before it reads."""
        pickle._Unpickler.dispatch[pickle.BINBYTES8[0]](self)  # type: ignore[arg-type]


def require_keys(keys: Sequence[Any]) -> None:
    """Large numbers can be chosen to collide, and containers to take for ever to hash."""
    for key in keys:
        short_text = isinstance(key, str | bytes) and len(key) <= MAX_KEY_LENGTH
        if not (short_text or key is None or (isinstance(key, int) and abs(key) < 2**32)):
            raise ValueError("a key is neither a short name nor a small number")


#: Where the values that an operation hashes lie on the stack, since the last mark.
KEYS = {
    pickle.SETITEM[0]: slice(-2, -1),
    pickle.SETITEMS[0]: slice(0, None, 2),
    pickle.DICT[0]: slice(0, None, 2),
    pickle.ADDITEMS[0]: slice(None),
    pickle.FROZENSET[0]: slice(None),
}
REPLACED: dict[int, Any] = {
    pickle.BUILD[0]: Unpickler._build,
    pickle.BYTEARRAY8[0]: Unpickler._bytearray,
    pickle.NEWOBJ[0]: pickle._Unpickler.dispatch[pickle.REDUCE[0]],  # A stand-in is called either way.
}
