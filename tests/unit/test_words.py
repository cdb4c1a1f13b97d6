import ast
from collections import Counter

from support import ROOT


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "detaudit").rglob("*.py"))
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert "Report" in names and [name for name, count in names.items() if count > 1] == []
