"""Project-wide invariants: import levels, literals, and consistency of the docs with the code."""

import ast
import re
import runpy
from graphlib import TopologicalSorter

from charrnn.tasks.registry import SPEC_MODULES
from tests.support.files import ROOT

LEVELS = [
    {"cells", "errors", "arrays", "rng", "resources", "version", "forking"},
    {"config", "data"},
    {"backends", "io", "distributed"},
    {"nn", "optim"},
    {"model"},
    {"decoding", "scoring"},
    {"report", "export"},
    {"tasks", "lessons"},
    {"training"},
    {"api"},
    {"__init__", "sklearn"},
    {"cli", "__main__"},
]
LEVEL_BY_PACKAGE = {name: level for level, names in enumerate(LEVELS) for name in names}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "charrnn").rglob("*.py")
}


# Every level may look a task up by name. The registry imports no task until then.
REGISTRY = "charrnn.tasks.registry"
# Flags of other programs, by the module that names them.
FOREIGN_FLAGS = {("charrnn.distributed", "--mpi")}  # srun


def parse_module(module):
    return ast.parse(MODULES[module].read_bytes())


def iter_imports(module):
    """Yield the imported modules, except `tasks.spec` where only annotations use it."""
    nodes = list(ast.walk(parse_module(module)))
    annotation_imports = {
        statement
        for node in nodes
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for statement in node.body
        if getattr(statement, "module", None) == "charrnn.tasks.spec"
    }
    for node in nodes:
        if node in annotation_imports:
            continue
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def get_package(module):
    return [*module.split("."), "__init__"][1]


def get_level(module):
    return 0 if module == REGISTRY else LEVEL_BY_PACKAGE[get_package(module)]


def test_no_module_imports_a_higher_level():
    upward_imports = {
        (module, name)
        for module in MODULES
        for name in iter_imports(module)
        if name.split(".")[0] == "charrnn" and get_level(name) > get_level(module)
    }
    assert not upward_imports


def test_task_names_are_literals_only_in_tasks_and_migrations():
    # `header.py` lists "tag" as a common column name.
    exempt_pattern = r"charrnn\.(tasks\..+|io\.migrations|data\.tables\.header)"
    literals = set()
    for module in MODULES:
        if re.fullmatch(exempt_pattern, module):
            continue
        nodes = list(ast.walk(parse_module(module)))
        # The overloads of `charrnn.train` name tasks in `Literal` types.
        annotations = {node.annotation for node in nodes if isinstance(node, ast.arg)} - {None}
        annotation_nodes = {node for annotation in annotations for node in ast.walk(annotation)}
        literals |= {
            (module, node.lineno, node.value)
            for node in set(nodes) - annotation_nodes
            if isinstance(node, ast.Constant) and node.value in SPEC_MODULES
        }
    assert not literals
    for path in (ROOT / "charrnn/report/assets").rglob("*.js"):
        assert not re.search(r"\.task(\]| [=!]==)", path.read_text("utf-8")), path


def iter_exempt_expressions(tree):
    """Yield the expressions that may contain a flag: docstrings, and command-line-only texts."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Expr(value=ast.Constant())
                | ast.Call(func=ast.Name(id="define_setting"))
                | ast.Assign(targets=[ast.Name(id="_LESSONS_HEADING")])
            ):
                yield node
            case ast.Call(func=ast.Name(id="select_wording")):
                yield from node.args[:1]
                yield from (keyword for keyword in node.keywords if keyword.arg == "command_line")


def test_flags_are_literals_only_in_cli_and_help_texts():
    """Other code must use `format_option`, so that Python callers read keywords."""
    literals = set()
    for module in MODULES:
        if get_package(module) in ("cli", "errors"):
            continue
        tree = parse_module(module)
        exempt_nodes = {node for root in iter_exempt_expressions(tree) for node in ast.walk(root)}
        literals |= {
            (module, node.lineno, flag)
            for node in set(ast.walk(tree)) - exempt_nodes
            if isinstance(node, ast.Constant) and isinstance(node.value, str)
            for flag in re.findall(r"(?<![\w-])--[a-z][-a-z]*", node.value)
            if (module, flag) not in FOREIGN_FLAGS
        }
    assert not literals


def test_each_library_is_imported_only_by_its_own_package():
    for module in MODULES:
        for name in iter_imports(module):
            package = name.split(".")[0]
            assert package not in ("numba", "llvmlite") or ".backends.cpu." in module, module
            assert package not in ("click", "tqdm") or get_package(module) == "cli", module
            assert package != "mpi4py" or module.endswith(".mpi"), module
            assert package not in ("cupy", "nvmath") or ".backends.cuda." in module, module
            assert package != "torch", module


def test_only_backends_package_root_imports_concrete_backends():
    for module in MODULES.keys() - {"charrnn.backends"}:
        for name in iter_imports(module):
            if backend_match := re.match(r"charrnn\.backends\.(?!base|buffers|self_test)\w+", name):
                assert module.startswith(backend_match[0]), module


def test_imports_have_no_cycles():
    graph = {module: set(iter_imports(module)) & MODULES.keys() for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_training_loop_imports_no_concrete_task():
    for name in (
        "loop",
        "data_parallel",
        "planner",
        "cost_model",
        "state",
        "scheduling",
        "epoch_search",
    ):
        imported_modules = " ".join(iter_imports(f"charrnn.training.{name}"))
        assert not re.search(r"tasks\.(?!base)|scoring|decoding|vocabulary", imported_modules), name


def test_reading_path_is_under_500_lines():
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.split("## The reading path")[1].split("\n## ")[0]
    names = re.findall(r"^\| \d+ \| \[`(.+?)`\]", section, re.MULTILINE)
    text = "".join((ROOT / "charrnn" / name).read_text("utf-8") for name in names)
    assert "for t, " in text and text.count("\n") < 500


def test_command_reference_is_current():
    reference = runpy.run_path(str(ROOT / "scripts/reference.py"))["build_reference"]()
    assert (ROOT / "docs/commands.md").read_text() == reference, "run `make reference`"


def test_relative_links_in_docs_resolve():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_no_command_installs_charrnn_by_name():
    """The name charrnn on PyPI belongs to an unrelated package, so commands must use a path."""
    install_pattern = re.compile(
        r"\bcharrnn\[|\b(?:install|add|uvx|pipx run)(?: +-[-\w]+)* +['\"]?charrnn\b"
    )
    patterns = "*.md", "*.toml", "Makefile", ".ci/*", "docs/*.md", "scripts/*.py"
    for path in [*MODULES.values(), *(path for glob in patterns for path in ROOT.glob(glob))]:
        assert not install_pattern.search(path.read_text("utf-8")), path
