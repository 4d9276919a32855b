"""Other libraries' private parts are used only in `models/compat.py`."""

import ast
from pathlib import Path

import pytest

import reroll

SOURCE = Path(reroll.__file__).parent
# The standard library documents these, in spite of their underscores.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_field_defaults", "_make", "_exit", "_current_frames"}
# These files lie below models/, so they cannot import compat.py, and torch has no public name for what they need.
BELOW_MODELS = {
    "distributed/ranks.py": {"_abort_process_group"},
    "kernels/triton/packed_attention.py": {"_dynamo"},
    "kernels/triton/paged_attention.py": {"_dynamo"},
    "kernels/triton/state_step.py": {"_dynamo"},
}
# The code verifier works without torch, which compat.py imports.
WITHOUT_TORCH = {"rewards/verifiers/code/runners/mounts.py": {"_base_executable"}}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def names_reached_by(node):
    """The names that one node looks up on something other than its own object."""
    match node:
        case ast.Attribute() if not is_on_self(node):
            return [node.attr]
        case ast.Import():
            return [part for alias in node.names for part in alias.name.split(".")]
        case ast.ImportFrom():
            return [*(node.module or "").split("."), *(alias.name for alias in node.names)]
        case ast.keyword(arg=str()):
            return [node.arg]
        case ast.Call(
            func=ast.Name("getattr" | "hasattr" | "setattr" | "delattr"), args=[_, ast.Constant(name), *_]
        ):
            return [name]
        case ast.Subscript(value=ast.Call(func=ast.Name("vars")), slice=ast.Constant(name)):
            return [name]
    return []


def names_defined_by(node):
    match node:
        case ast.Attribute(ctx=ast.Store()) if is_on_self(node):
            return [node.attr]
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return [node.name]
        case ast.AnnAssign(target=ast.Name(name)):
            return [name]
        case ast.Assign(targets=[ast.Name("__slots__")]):
            return ast.literal_eval(node.value)
    return []


def private_parts(code):
    """The private names that a file uses and does not itself define."""
    nodes = list(ast.walk(ast.parse(code)))
    reached = {name for node in nodes for name in names_reached_by(node) if is_private(name)}
    defined = {name for node in nodes for name in names_defined_by(node)}
    return reached - defined - DOCUMENTED


def test_private_parts_are_used_only_in_compat():
    uses = {}
    for path in SOURCE.rglob("*.py"):
        names = private_parts(path.read_text(encoding="utf-8"))
        if names:
            uses[path.relative_to(SOURCE).as_posix()] = names

    assert "_attn_implementation" in uses.pop("models/compat.py")
    assert uses == BELOW_MODELS | WITHOUT_TORCH


@pytest.mark.parametrize(
    "code",
    [
        "layer._hidden",
        "self.layer._hidden = 1",
        "import torch._hidden",
        "from torch.utils._hidden import leaves",
        "from torch import _hidden",
        "load(_hidden=False)",
        "getattr(layer, '_hidden', None)",
        "vars(layer)['_hidden']",
    ],
)
def test_each_way_to_reach_a_private_part_is_seen(code):
    assert private_parts(code) == {"_hidden"}


def test_a_file_may_use_its_own_private_names():
    assert not private_parts("self._rows = []; other._rows; row._replace(a=1); layer.__class__")
    assert not private_parts("__slots__ = ('_rows',); other._rows")
