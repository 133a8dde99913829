"""Where a class of the user's own is written, and its source. Nothing is imported to find out."""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from pathlib import Path

from dnnlib import UserError
from training.settings.own_names import NOT_PYTHON, OwnName

Sources = dict[str, str]  # By module name.
FRUGANS = {"frugan", "frugan_core", "dani", "qaddrs", "training", "metrics", "torch_utils", "dnnlib"}
MAX_CHARACTERS = 2_000_000
DEFINITIONS = (ast.ClassDef, ast.FunctionDef)


def in_current_folder(top_level: str) -> ModuleSpec | None:
    return PathFinder.find_spec(top_level, [str(Path.cwd())])


def find(module: str) -> ModuleSpec | None:
    """In the current folder, or else among the installed packages."""
    top_level, *rest = module.split(".")
    spec = in_current_folder(top_level)
    if spec is None or spec.origin is None:  # A bare folder gives way to a package, as in Python.
        installed = find_spec(top_level) if top_level != "__main__" else None
        spec = installed if installed and (spec is None or installed.origin) else spec
    for part in rest:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        # By its last name, since a bare folder's spec would look for its parent among the imported modules.
        spec = PathFinder.find_spec(part, folders)
    return spec


def sources(name: OwnName) -> Sources:
    """What the class's behaviour rests on: its part of its module, and the user's modules which that imports.

    Comments, docstrings and layout are left out, and so are the module's names that it does not use.
    """
    PathFinder.invalidate_caches()
    spec = find(name.module)
    if spec is None or spec.origin is None:
        raise UserError(f"there is no module {name.module} in {Path.cwd()} or among the installed packages")
    found: Sources = {}
    pending = [(name.module, spec)]
    while pending:
        module, spec = pending.pop()
        if module not in found and (tree := _read(spec)):
            tree = _needed_by(name.attribute, tree) if module == name.module else tree
            found[module] = ast.unparse(tree)
            if sum(map(len, found.values())) > MAX_CHARACTERS:
                raise UserError(f"{name.bare} rests on over {MAX_CHARACTERS:,} characters of its own package")
            package = module if spec.submodule_search_locations else module.rpartition(".")[0]
            imported = (each for each in _imports(tree, package) if _is_the_users(each, name.module))
            pending += [(each, own) for each in set(imported) - found.keys() if (own := find(each))]
    return dict(sorted(found.items()))


def changed(before: Sources, now: Sources) -> list[str]:
    """The modules that differ. Another Python may have spelled the same code otherwise."""

    def respelled(text: str | None) -> str | None:
        try:
            return text and ast.unparse(ast.parse(text))
        except NOT_PYTHON:
            return text

    return [name for name in sorted(before | now) if respelled(before.get(name)) != respelled(now.get(name))]


def _read(spec: ModuleSpec) -> ast.Module | None:
    if not (spec.origin or "").endswith(".py"):
        return None
    try:
        tree = ast.parse(Path(str(spec.origin)).read_bytes())
    except SyntaxError as error:
        raise UserError(f"{spec.origin}, line {error.lineno}: {error.msg}") from error
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def _needed_by(attribute: str, tree: ast.Module) -> ast.Module:
    """Without the names that nothing kept mentions, and the block that runs as a script."""
    body = [
        node for node in tree.body if not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test))
    ]
    mentioned, kept = {attribute}, list[ast.stmt]()
    while kept != (more := [node for node in body if not _bound(node) or _bound(node) & mentioned]):
        kept = more
        mentioned |= {node.id for each in kept for node in ast.walk(each) if isinstance(node, ast.Name)}
    for node in kept:
        if isinstance(node, ast.Import | ast.ImportFrom) and _bound(node):
            node.names = [alias for alias in node.names if _bound_by(alias) in mentioned]
    return ast.Module(kept, [])


def _bound(node: ast.stmt) -> set[str]:
    """The names that a statement defines, if that is all that it does."""
    if isinstance(node, DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return set(map(_bound_by, node.names)) - {"*"}
    if isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets):
        return set(map(ast.unparse, node.targets))
    return set()


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:  # `import a.b` also gives all of `a`.
                yield from accumulate(alias.name.split("."), "{}.{}".format)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _is_the_users(module: str, named: str) -> bool:
    top_level = module.partition(".")[0]
    if top_level in FRUGANS or top_level in sys.stdlib_module_names:
        return False
    local = in_current_folder(top_level)
    return top_level == named.partition(".")[0] or (
        local is not None and local.origin == getattr(find(top_level), "origin", None)
    )
