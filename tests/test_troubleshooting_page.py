"""The troubleshooting page quotes the messages that the code has."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_each_quoted_message_exists():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(value for value in constants if isinstance(value, str))
    cells = re.findall(r"^\| (?!Message|\w+'s \")(.+?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = [quote.strip() for cell in cells for quote in re.split(r", |\.\.\.|Rank N", cell)]
    assert len(quotes) > 40 and [quote for quote in quotes if quote not in texts] == []
