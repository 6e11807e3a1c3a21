import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lessjob"
LAYERS = [
    *("__main__", "cli", "__init__", "api", "generate", "runners", "checks", "stages"),
    *("results", "evaluation", "explaining", "selection", "scoring", "compute", "run"),
    *("method", "curation", "data", "report", "store", "job", "bundled", "log", "errors", "redaction"),
]
NAMES_ONLY = {
    "stages.STAGE_NAMES",
    "scoring.METHODS",
    "scoring.LEADERS",
    "scoring.NEEDS_MOMENTS",
}  # their packages' __init__ imports nothing


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        layer = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, _, rest in ((prefix + alias.name).partition(".") for alias in node.names):
                    if (
                        top == "lessjob"
                        and rest.partition(".")[0] in LAYERS[:layer]
                        and rest not in NAMES_ONLY
                    ):
                        upward.append(f"{path.relative_to(PACKAGE)} imports {rest}")
    assert not upward


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1 and not name.startswith("_")]


@pytest.mark.parametrize(
    ("code", "forbidden"),
    [
        (
            "import lessjob.results.page, lessjob.scoring.keywords, lessjob.runners.local",
            "torch transformers",
        ),
        (
            "from lessjob.cli.main import lessjob; lessjob(['--help'], standalone_mode=False)",
            "torch numpy boto3 kubernetes openai",
        ),
        ("import lessjob.run.opening, lessjob.stages.table", "torch scipy boto3 huggingface_hub pyarrow"),
    ],
    ids=["score", "help", "status"],
)
def test_light_commands_import_nothing_heavy(code, forbidden):
    script = f"{code}\nimport sys; print(*sys.modules, file=sys.stderr)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert not set(loaded.split()) & set(forbidden.split())
