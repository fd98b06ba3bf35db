"""The Python examples of the README and the manual, for the tests and for `nox`."""

import re
from collections.abc import Iterator
from pathlib import Path

from tests.support.process import ROOT

PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]
)


def find_code_blocks(text: str) -> list[str]:
    """Returns the Python code blocks of a Markdown text."""
    return re.findall(r"(?s)```python\n(.*?)```", text)


def read_code_blocks(page: Path) -> list[str]:
    return find_code_blocks(page.read_text("utf-8"))


SETUP_CODE = read_code_blocks(ROOT / "docs/recipes.md")[0]


def generate_scripts() -> Iterator[tuple[str, str]]:
    """Yields each example's name, and its code after any shared setup that it needs."""
    for page in PAGES:
        for index, code in enumerate(read_code_blocks(page)):
            is_self_contained = re.search("(import|from) (fcgd_optax|benchmarks)", code)
            yield (
                f"{page.stem}_{index}",
                code if is_self_contained else SETUP_CODE + code,
            )


def read_section(page_name: str, heading: str) -> str:
    """Returns the text between `heading` and the next heading of a page in docs/."""
    text = (ROOT / "docs" / page_name).read_text("utf-8")
    return re.split(r"\n##+ ", text.split(f"# {heading}\n")[1])[0]


def read_example(page_name: str, heading: str, index: int = 0) -> str:
    return find_code_blocks(read_section(page_name, heading))[index]
