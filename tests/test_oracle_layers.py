"""The oracle's imports run one way, and only its backend knows transformers."""

import ast
import graphlib
import importlib.util

from helpers import ROOT

PACKAGE = ROOT / "oracle_py/parity_oracle"
# A folder may import from those after it.
LAYERS = ["rpc", "diagnosis", "evidence", "scripts", "engine", "backends", "protocol"]
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(module):
    """Of any depth, but for those that only annotations need."""
    tree, found = ast.parse(MODULES[module].read_text()), set()
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            found |= {member if (member := f"{base}.{alias.name}") in MODULES else base for alias in node.names}
    return found


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_imports_run_one_way():
    pairs = [(module, used) for module in MODULES for used in imports(module) if used.startswith("parity_oracle.")]
    assert len(pairs) > len(MODULES)
    assert [(module, used) for module, used in pairs if layer(used) < layer(module)] == []


def test_no_files_import_each_other():
    graphlib.TopologicalSorter({module: imports(module) & MODULES.keys() for module in MODULES}).prepare()


def test_only_its_backend_imports_transformers():
    users = {module for module in MODULES if any(used.partition(".")[0] == "transformers" for used in imports(module))}
    assert users
    assert [module for module in users if ".backends.transformers." not in module] == []


def test_the_engine_knows_no_backend_but_the_base():
    engine = [module for module in MODULES if module.startswith("parity_oracle.engine.")]
    assert [used for module in engine for used in imports(module) if ".transformers" in used] == []
