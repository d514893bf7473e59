"""The snippets in the docs, the docstrings and the examples all run."""

import doctest
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import run_script
from reference import draw_normal

import jax_layernorm as ln

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def run_example(name, *arguments):
    return run_script(ROOT / "examples" / name, *arguments)


def parse_losses(stdout):
    return [float(loss) for loss in re.findall(r"loss (\d\S*)", stdout)]


# test_frameworks.py says where the snippets of frameworks.md run.
SNIPPET_PAGES = [page for page in PAGES if list_snippets(page) and page.name != "frameworks.md"]


@pytest.mark.parametrize("page", SNIPPET_PAGES, ids=lambda page: page.name)
def test_snippets(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    if page.name == "gpu.md":
        request.getfixturevalue("gpu_kernels")
        names = {
            "ln": ln,
            "x": draw_normal((8, 64)),
            "residual": draw_normal((8, 64)),
            **ln.init(64),
        }
    if page.name == "mlpack-files.md":
        shutil.copy(ROOT / "tests/data/archives/pre4_layer.json", "layer.json")
        shutil.copy(ROOT / "tests/data/archives/v47_ffn.bin", "model.bin")
        Path("weights.csv").write_text("1\n2\n3\n4\n")
        names = {"x": draw_normal((5, 3))}
    for snippet in list_snippets(page):
        exec(snippet, names)
    assert "y" in names or "gradients" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


def test_the_changelog_has_this_version():
    assert f"\n## {ln.__version__} " in (ROOT / "CHANGELOG.md").read_text()


def test_docstrings():
    failed, attempted = doctest.testmod(ln.functional)
    assert attempted and not failed


@pytest.mark.slow
def test_quickstart():
    stdout = run_example("quickstart.py", "--steps", 100)
    assert "jax_layernorm: backward float32[32, 32, 96] on llvm" in stdout
    assert parse_losses(stdout)[-1] < 0.7 * parse_losses(stdout)[0]


@pytest.mark.slow
def test_diffusion_transformer():
    first, *_, last = parse_losses(
        run_example("diffusion_transformer.py", "--steps", 40, "--layers", 1)
    )
    assert last < 0.7 * first


@pytest.mark.slow
def test_sharded_training():
    first, *_, last = parse_losses(run_example("sharded_training.py"))
    assert last < first / 5


@pytest.mark.slow
def test_mlpack_finetune(tmp_path):
    run_example("mlpack_finetune.py", tmp_path / "tuned.json")
    layers = ln.mlpack.load_network(tmp_path / "tuned.json")
    assert [layer.params["scale"].size for layer in layers] == [6, 3]


@pytest.mark.slow
def test_denoiser(tmp_path):
    from PIL import Image  # The other tests here must run without the examples' dependencies.

    run_example("denoiser.py", "--steps", 60, "--output", tmp_path / "picture.png")
    with Image.open(tmp_path / "picture.png") as picture:
        noisy, denoised, clean = np.split(np.asarray(picture, float), 3)
    assert np.mean((denoised - clean) ** 2) < np.mean((noisy - clean) ** 2) / 2
