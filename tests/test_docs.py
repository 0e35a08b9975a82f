import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page):
    with jax.numpy_rank_promotion("allow"):
        exec(compile(EXAMPLES[page], page, "exec"), {})
