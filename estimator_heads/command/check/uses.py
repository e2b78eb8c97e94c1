"""Finds the dotted names that a file takes from its imports, without running any of it.

import tensorflow as tf
slim = tf.contrib.slim
slim.conv2d(x)             uses Name("tensorflow", ("contrib", "slim", "conv2d"))
"""

import ast
import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_MISSING = {"AttributeError", "ImportError", "ModuleNotFoundError"}
_ANY_ERROR = {"BaseException", "Exception"}
_ONLY_BINDS = (ast.Assign, ast.Import, ast.ImportFrom)


class Name(NamedTuple):
    """A module that is imported, and the attributes that are then taken from it.

    Attributes:
        is_from: Whether the first attribute comes by `from ... import`, and so may be a module.
    """

    module: str
    attributes: tuple[str, ...] = ()
    is_from: bool = False

    def __str__(self) -> str:
        return ".".join([self.module, *self.attributes])

    def extended(self, attributes: Sequence[str]) -> "Name":
        return self._replace(attributes=(*self.attributes, *attributes))


@dataclasses.dataclass(frozen=True)
class Use:
    """A place where a file needs a name.

    Attributes:
        as_typed: The name as the program spells it.
        instead_of: For a use in an `except`, the names of its `try`. It counts only if one fails.
        unless_missing: The guarded import that the name comes from, whose failure is handled.
    """

    name: Name
    line: int
    as_typed: str
    instead_of: tuple[Name, ...] = ()
    unless_missing: Name | None = None


class _Alias(NamedTuple):
    name: Name
    is_guarded: bool = False


class Reader(ast.NodeVisitor):
    """Reads one file.

    Attributes:
        uses: Those that nothing in the file guards.
        assigned: The names that the file defines itself, as `tf.gfile = tf.io.gfile` does.
        is_a_program: Whether the file asks if it is `__main__`.
        skipped: The names that are used under a guard.
        stars: The modules from which it imports `*`.
    """

    def __init__(self, tree: ast.Module, inherited: Mapping[str, Name]) -> None:
        self.uses: list[Use] = []
        self.assigned: set[str] = set()
        self.is_a_program = False
        self.skipped: list[Name] = []
        self.stars: list[str] = []
        self._scope = collections.ChainMap[str, _Alias | None]()
        self._scope.update({key: _Alias(name) for key, name in inherited.items()})
        self._guarded: list[Name] | None = None
        self._instead_of: tuple[Name, ...] = ()
        self._functions: list[tuple[ast.AST, collections.ChainMap[str, _Alias | None]]] = []
        self.visit(tree)
        self.exports = {key: alias.name for key, alias in self._scope.items() if alias}
        # A function runs after the code around it, and so sees the imports that come later.
        for body, scope in self._functions:
            self._scope = scope
            self.visit(body)

    def visit_Import(self, node: ast.Import) -> None:
        for each in node.names:
            root = each.name.partition(".")[0]
            self._use(Name(each.name), each, each.name)
            self._bind(each.asname or root, Name(each.name if each.asname else root))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * bool(node.level) + (node.module or "")
        for each in node.names:
            name = Name(module) if each.name == "*" else Name(module, (each.name,), is_from=True)
            self._use(name, each, str(name))
            self._bind(each.asname or each.name, name)
            if each.name == "*":
                self.stars.append(module)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if (alias := self._alias_of(node)) is None:
            self.generic_visit(node)
        elif isinstance(node.ctx, ast.Load):
            guarded = self._scope[_root_of(node)[0]]
            origin = guarded.name if guarded and guarded.is_guarded else None
            self._use(alias.name, node, ast.unparse(node), origin)
        else:
            self.assigned.add(str(alias.name))
            self.visit(node.value)

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._bind(node.id, None)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        if node.value is None:
            return
        self.visit(node.value)
        pairs = []
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs += list(zip(target.elts, node.value.elts, strict=False))
            else:
                pairs.append((target, node.value))
        for target, alias in [(target, self._alias_of(value)) for target, value in pairs]:
            if isinstance(target, ast.Name) and alias:
                self._bind(target.id, alias.name, alias.is_guarded)
            else:
                self.visit(target)

    visit_AnnAssign = visit_Assign

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        self.visit(node.args)
        parameters = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        scope = self._scope.new_child(dict.fromkeys(parameters))
        if isinstance(node, ast.Lambda):
            self._functions.append((node.body, scope))
            return
        for each in filter(None, [*node.decorator_list, node.returns]):
            self.visit(each)
        self._bind(node.name, None)
        if self._guarded is None:
            self._functions += [(statement, scope) for statement in node.body]

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._visit_in_a_scope([*node.bases, *node.keywords, *node.decorator_list, *node.body])
        self._bind(node.name, None)

    def visit_ListComp(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> None:
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._visit_in_a_scope([*node.generators, *results])

    visit_SetComp = visit_GeneratorExp = visit_DictComp = visit_ListComp

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        self.is_a_program |= "__name__" in _identifiers(node.test)
        if any(map(self._asks_what_tensorflow_has, ast.walk(node.test))):
            self._visit_guarded(list(ast.iter_child_nodes(node)))
        else:
            self.generic_visit(node)

    visit_IfExp = visit_If

    def _asks_what_tensorflow_has(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Name("hasattr"), [subject, *_]):
                alias = self._alias_of(subject)
            case ast.Attribute(subject, "__version__" | "VERSION"):
                alias = self._alias_of(subject)
            case _:
                return isinstance(node, ast.Name) and node.id == "TYPE_CHECKING"
        return alias is not None and alias.name.module.startswith("tensorflow")

    def visit_Try(self, node: ast.Try) -> None:
        handlers = [each for each in node.handlers if _allows_a_missing_name(each, node.body)]
        if not handlers:
            self.generic_visit(node)
            return
        tried = self._visit_guarded(node.body)
        aliases, before = dict(self._scope.maps[0]), self._instead_of
        self._instead_of = tuple(tried)
        for handler in handlers:
            self.visit(handler)
        self._instead_of = before
        self._scope.update({key: alias for key, alias in aliases.items() if alias})
        for statement in [*node.orelse, *node.finalbody]:
            self.visit(statement)

    def _visit_guarded(self, nodes: Sequence[ast.AST]) -> list[Name]:
        """Returns the names that the nodes use."""
        before, self._guarded = self._guarded, (used := list[Name]())
        for node in nodes:
            self.visit(node)
        self._guarded = before
        return used

    def _visit_in_a_scope(self, nodes: Sequence[ast.AST]) -> None:
        before, self._scope = self._scope, self._scope.new_child()
        for node in nodes:
            self.visit(node)
        self._scope = before

    def _bind(self, identifier: str, name: Name | None, is_guarded: bool = False) -> None:
        self._scope[identifier] = name and _Alias(name, is_guarded or self._guarded is not None)

    def _use(
        self, name: Name, node: ast.expr | ast.alias, as_typed: str, origin: Name | None = None
    ) -> None:
        if self._guarded is None:
            self.uses.append(Use(name, node.lineno, as_typed, self._instead_of, origin))
        else:
            self._guarded.append(name)
            self.skipped.append(name)

    def _alias_of(self, node: ast.expr) -> _Alias | None:
        root, attributes = _root_of(node)
        alias = self._scope.get(root)
        return alias and alias._replace(name=alias.name.extended(attributes))


def _root_of(node: ast.expr) -> tuple[str, list[str]]:
    """`("a", ["b", "c"])` for `a.b.c`. The root is empty if it is no plain name."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    return node.id if isinstance(node, ast.Name) else "", attributes


def _allows_a_missing_name(handler: ast.ExceptHandler, tried: Sequence[ast.stmt]) -> bool:
    """A `try` around a whole job, which reports any error, does not."""
    caught = _ANY_ERROR if handler.type is None else set(_identifiers(handler.type))
    only_binds = all(isinstance(each, _ONLY_BINDS) for each in tried)
    goes_on = not any(isinstance(each, ast.Raise) for each in handler.body)
    return goes_on and bool(caught & _MISSING or (caught & _ANY_ERROR and only_binds))


def _identifiers(node: ast.AST) -> Iterator[str]:
    return (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
