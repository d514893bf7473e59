"""Runs the recipes of docs/frameworks.md as they are printed there."""

import re
from pathlib import Path
from types import SimpleNamespace

PAGE = Path(__file__).parents[1] / "docs" / "frameworks.md"


def run_recipe(heading):
    """Runs the first Python snippet under `heading`, and returns the names that it defines."""
    snippet = re.search(rf"\n## {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    names = {"__name__": __name__}
    exec(snippet, names)
    return SimpleNamespace(**names)
