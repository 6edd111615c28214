"""The docs' examples run, their links lead somewhere, and the reference is complete."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dpcourse as dp
from dpcourse.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
RUN_EACH = """
import os, runpy, sys
for script in sys.argv[1:]:
    os.chdir(os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")
"""


@pytest.mark.slow
def test_each_pages_examples_run_in_order(tmp_path):
    for page in ("own-models", "checkpoints", "data", "launching", "communication", "measuring"):
        examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text())
        assert examples
        (tmp_path / page).mkdir()
        (tmp_path / page / "examples.py").write_text("\n".join(examples))
    subprocess.run([sys.executable, "-c", RUN_EACH, *sorted(tmp_path.glob("*/*.py"))], check=True)


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("notebooks/[0-9]*.ipynb"))], ids=lambda page: page.name
)
def test_relative_links_lead_to_files(page):
    text = page.read_text()
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    text = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    # A learner may have moved an exercise away, which must not fail the tests.
    targets = [target.replace("../exercises/", "../solutions/") for target in targets]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_exactly_the_public_names():
    listed = set(re.findall(r"`dp\.(\w+)", (ROOT / "docs/reference.md").read_text()))
    assert listed == set(dp.__all__)


@pytest.mark.parametrize("name", ["parallelize", "run", "Loader", "export"])
def test_a_docstring_describes_every_option(name):
    call = getattr(dp, name)
    options = [
        p.name for p in inspect.signature(call).parameters.values() if p.default is not p.empty
    ]
    assert options and [each for each in options if f" {each}: " not in call.__doc__] == []


def test_the_reference_lists_every_command():
    page = (ROOT / "docs/reference.md").read_text()
    assert [name for name in COMMANDS if f"`{name}`" not in page] == []


def test_the_architecture_page_lists_every_patch_of_torch():
    patches = (ROOT / "dpcourse/_torch.py").read_text().partition("\n# Patches.")[2]
    names = re.findall(r"^def ([a-z]\w+)", patches, re.MULTILINE)
    page = (ROOT / "docs/architecture.md").read_text()
    assert names and [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.slow
def test_importing_the_package_loads_no_notebook_library_and_no_compiler():
    heavy = "{'matplotlib', 'IPython', 'ipywidgets', 'jupyterlab', 'torch._dynamo'}"
    script = f"import sys; from dpcourse import *; sys.exit(bool({heavy} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_map_of_the_course_gives_each_notebooks_own_time_and_sections():
    first, *others = sorted(ROOT.glob("notebooks/[0-9]*.ipynb"))
    for path in others:
        text = path.read_text()
        row, *in_a_hurry = re.findall(rf"\| \[\d+\]\({path.name}\) \| (.*) \|", first.read_text())
        assert f"**Time:** about {row.split(' | ')[-1]} minutes" in text, path.name
        assert all(f"## {each.split(' | ')[0]}\\n" in text for each in in_a_hurry), path.name
        assert f"(notebooks/{path.name})" in (ROOT / "README.md").read_text()
