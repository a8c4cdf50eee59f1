"""Finding what our code takes from the private parts of libraries."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from transformers import Trainer

# Python documents these for general use, in spite of their underscores.
PUBLIC = {"_exit", "_asdict", "_replace", "_fields", "_field_defaults", "_make", "_typeshed"}
BY_NAME = {"getattr", "setattr", "hasattr", "delattr"}


def is_private(name: str) -> bool:
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None and name not in PUBLIC


def is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("hf_clm", "tests")


def syntax_of(cls: type) -> ast.ClassDef:
    return ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]


def private_attributes(tree: ast.AST, owners: Iterable[str]) -> set[str]:
    """The private names that follow one of `owners` and a dot."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and is_private(node.attr)]
    return {node.attr for node in attributes if ast.unparse(node.value) in owners}


def private_members(definition: ast.ClassDef) -> set[str]:
    """The private methods and attributes that a class defines or assigns."""
    names = set()
    for statement in definition.body:
        if isinstance(statement, ast.FunctionDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            names |= {node.id for node in targets if isinstance(node.ctx, ast.Store)}
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return set(filter(is_private, names))


# Any module


def private_uses(source: str, namespace: dict[str, object]) -> set[str]:
    """The private names of others that a module uses. `namespace` holds what the module has defined."""
    tree = ast.parse(source)
    members = set()
    inherited = set()
    overridden = set()
    for definition in ast.walk(tree):
        if isinstance(definition, ast.ClassDef):
            defined = private_members(definition)
            members |= defined
            for base in getattr(namespace.get(definition.name), "__mro__", ())[1:]:
                if is_ours(base):
                    inherited |= private_members(syntax_of(base))
                else:
                    overridden |= {name for name in defined if _has_member(base, name)}

    uses = set(overridden)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_own_member = node.attr in members and not _starts_at_a_library(owner, namespace)
            is_inherited = node.attr in inherited and owner in ("self", "cls", "super()")
            if not is_own_member and not is_inherited:
                uses.add(node.attr)
        else:
            uses |= set(filter(is_private, _names_without_a_dot(node))) - members
    return uses


def _has_member(library_class: type, name: str) -> bool:
    if hasattr(library_class, name):
        return True
    try:
        return re.search(rf"\bself\.{name}\b", inspect.getsource(library_class)) is not None
    except (OSError, TypeError):  # It is written in C.
        return False


def _starts_at_a_library(expression: str, namespace: dict[str, object]) -> bool:
    return inspect.ismodule(namespace.get(expression.partition(".")[0]))


def _names_without_a_dot(node: ast.AST) -> list[str]:
    """The names that `node` imports from a library, or looks up as text."""
    if isinstance(node, ast.Import):
        return [part for alias in node.names for part in alias.name.split(".")]
    if isinstance(node, ast.ImportFrom) and not node.module.startswith("hf_clm"):
        return [*node.module.split("."), *(alias.name for alias in node.names)]
    looks_up = isinstance(node, ast.Call) and ast.unparse(node.func) in BY_NAME
    if looks_up and isinstance(node.args[1], ast.Constant):
        return [node.args[1].value]
    if isinstance(node, ast.Call | ast.Subscript):
        return re.findall(r"(?:vars\([\w.]+\)|__dict__)(?:\[|\.\w+\()'(\w+)'", ast.unparse(node))
    return []


# A subclass of Trainer


class PrivateHooks:
    """The private methods of Trainer that a subclass overrides or calls."""

    def __init__(self, subclass: type[Trainer]) -> None:
        self.subclass = subclass
        trees = [syntax_of(cls) for cls in subclass.__mro__ if is_ours(cls)]
        methods = set()
        on_self = set()
        on_trainer = set()
        called = set()
        for tree in trees:
            methods |= {node.name for node in tree.body if isinstance(node, ast.FunctionDef) and is_private(node.name)}
            on_self |= private_attributes(tree, ["self"])
            on_trainer |= private_attributes(tree, ["super()", "Trainer"])
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and re.fullmatch(
                    r"(self|super\(\)|Trainer)\.\w+", ast.unparse(node.func)
                ):
                    called.add(node.func.attr)

        # A private method that we do not call ourselves is there for Trainer, even if Trainer has lost it.
        helpers = {name for name in (methods & on_self) - on_trainer if not hasattr(Trainer, name)}
        self.overridden = methods - helpers
        self.called = set(filter(is_private, called)) - helpers
        self.methods = self.overridden | self.called

    def missing(self) -> set[str]:
        return {name for name in self.methods if not hasattr(Trainer, name)}

    def with_other_parameters(self, pinned: dict[str, list[str]]) -> set[str]:
        """Our override shows which parameters we expect. Where it does not name them, `pinned` must."""
        changed = set()
        for name in self.methods - self.missing():
            ours = inspect.signature(getattr(self.subclass, name)).parameters
            passes_all_on = any(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in ours.values())
            expected = list(ours)[1:] if name in self.overridden and not passes_all_on else pinned.get(name)
            if list(inspect.signature(getattr(Trainer, name)).parameters)[1:] != expected:
                changed.add(name)
        return changed


@contextmanager
def calls_by_transformers(cls: type, methods: Iterable[str]) -> Iterator[set[str]]:
    """Yields a set that collects those of `methods` which transformers' own code calls."""
    called = set()

    def spy_on(name):
        method = getattr(cls, name)

        def spy(*args, **kwargs):
            if sys._getframe(1).f_globals["__name__"].startswith("transformers."):
                called.add(name)
            return method(*args, **kwargs)

        return spy

    with ExitStack() as patches:
        for name in methods:
            patches.enter_context(mock.patch.object(cls, name, spy_on(name)))
        yield called
