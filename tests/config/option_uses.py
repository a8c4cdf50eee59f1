"""Finding, from the source, the options whose values steer something.

A mention is no use. Neither is checking a value, settling it, printing it, or copying it into the Recipe.
"""

import ast
import re

SETTINGS_CLASSES = {"ModelArguments", "DataArguments", "ClmTrainingArguments", "Recipe"}
# The names of variables and attributes that hold one of those, such as `args`, `job.options` and `data_args`.
SETTINGS_VARIABLE = re.compile(r"(^|[._])(args|arguments|options|recipe|settings)(\.(model|data|training))?$")


def used_options(source: str) -> set[str]:
    return {node.attr for node, ancestors in _reads(ast.parse(source), []) if not _is_idle(node, ancestors)}


def _reads(node: ast.AST, ancestors: list[ast.AST]):
    """Each read of an attribute of the settings, with the nodes around it from the innermost outwards."""
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and _is_settings(node.value, ancestors):
        yield node, ancestors
    for child in ast.iter_child_nodes(node):
        yield from _reads(child, [node, *ancestors])


def _is_settings(owner: ast.expr, ancestors: list[ast.AST]) -> bool:
    if ast.unparse(owner) == "self":
        return any(isinstance(node, ast.ClassDef) and node.name in SETTINGS_CLASSES for node in ancestors)
    return SETTINGS_VARIABLE.search(ast.unparse(owner)) is not None


def _is_idle(read: ast.Attribute, ancestors: list[ast.AST]) -> bool:
    statement = next(node for node in ancestors if isinstance(node, ast.stmt))
    if any(isinstance(node, ast.FormattedValue) for node in ancestors):
        return True
    if _is_copied_into_the_recipe(read, ancestors) or _assigns_to(read, statement):
        return True
    if isinstance(statement, ast.If) and not statement.orelse:
        only_settles = all(_assigns_to(read, inner) for inner in statement.body)
        only_refuses = all(isinstance(inner, ast.Raise) for inner in statement.body)
        return only_settles or (only_refuses and _depends_on_settings_alone(statement.test, ancestors))
    return False


def _is_copied_into_the_recipe(read: ast.Attribute, ancestors: list[ast.AST]) -> bool:
    """The option is then used only if something uses the Recipe's field of the same name."""
    keyword, call = ancestors[:2]
    return (
        isinstance(keyword, ast.keyword)
        and keyword.arg == read.attr
        and ast.unparse(call).startswith(("Recipe(", "cls("))
    )


def _assigns_to(read: ast.Attribute, statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return [ast.unparse(target) for target in statement.targets] == [ast.unparse(read)]
    return False


def _depends_on_settings_alone(test: ast.expr, ancestors: list[ast.AST]) -> bool:
    """`if rollbacks > args.max_rollbacks: raise` is the option's effect, and `if args.x < 0: raise` is a check."""
    return all(_is_settings(node, ancestors) for node in ast.walk(test) if isinstance(node, ast.Name))
