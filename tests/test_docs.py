"""The docs' figures are the results files', their snippets run, and what they point to exists."""

import json
import os
import re
import shlex
import shutil

import pytest
import typer.main

from bench import tables
from domino_triton.cli.app import app, spread_paths
from domino_triton.models import families, presets
from tests.command import ROOT
from tests.ranks import mesh, on_ranks

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
# Their snippets are excerpts of the source.
FOR_CONTRIBUTORS = ["architecture.md", "contributing.md"]
MARKS = {
    "README.md": [pytest.mark.hub],
    "fitting.md": [pytest.mark.hub, pytest.mark.slow],
    "generation.md": [pytest.mark.hub, pytest.mark.slow],
    "trainers.md": [pytest.mark.hub, pytest.mark.slow],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_tables_are_up_to_date(page):
    text = page.read_text("utf-8")
    assert tables.MARKED.search(text)
    assert tables.filled(text) == text


def test_tables_follow_new_results_and_show_only_what_was_measured(tmp_path):
    shutil.copytree(tables.RESULTS, tmp_path, dirs_exist_ok=True)
    results = json.loads((tmp_path / "step.json").read_text())
    results["headline"] = {"llama3-8b.nvls.over_megatron": 9.876, "gpt3-13b.over_domino": 5.432}
    results["layers"]["llama3-8b.nvls"] = results["layers"]["llama3-8b"] | {"commit": "abc1234"}
    (tmp_path / "step.json").write_text(json.dumps(results))

    readme, performance = (
        tables.filled(page.read_text("utf-8"), tmp_path) for page in tables.PAGES[:2]
    )
    assert re.search(r"---\|\n\| Megatron-Core \| 9.88 \|  \|  \|\n\n.*commit \S*abc1234", readme)
    assert re.search(r"---\|\n\| released Domino's plan \|  \| 5.43 \|  \|\n\n.*ring", performance)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, []))
        for page in PAGES
        if page.name not in FOR_CONTRIBUTORS and blocks(page, "python")
    ],
)
@on_ranks(2)
def test_a_pages_snippets_run_in_order(page, workplace):
    mesh()
    os.chdir(workplace)
    names = {}
    for snippet in blocks(page, "python"):
        exec(snippet, names)
    assert all(parameter.isfinite().all() for parameter in names["model"].parameters())


def test_the_pages_commands_parse():
    commands = typer.main.get_command(app).commands
    shell = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"\bdomino-triton (\w+) ([^#\n]*)", shell)
    assert len(lines) >= 10
    for name, arguments in lines:
        commands[name].make_context(name, spread_paths(shlex.split(arguments)))


@pytest.mark.parametrize("name", FOR_CONTRIBUTORS)
def test_references_to_the_source_name_real_files_and_definitions(name):
    references = re.findall(r"`([\w/]+\.py): ([\w.]+)`", (DOCS / name).read_text("utf-8"))
    assert len(references) > (30 if name == "architecture.md" else 5)
    missing = []
    for file, qualified_name in references:
        path = (
            ROOT / file if file.startswith(("tests/", "bench/")) else ROOT / "domino_triton" / file
        )
        source = path.read_text("utf-8") if path.exists() else ""
        for part in qualified_name.split("."):
            if not re.search(rf"(class|def) {part}\b|^ *{part}(:| =)", source, re.MULTILINE):
                missing.append(f"{file}: {qualified_name}")
    assert not missing


def test_the_guide_to_adding_a_family_shows_a_real_entry():
    snippets = blocks(DOCS / "contributing.md", "py(?:thon)?")
    (granite,) = [snippet for snippet in snippets if "GraniteForCausalLM" in snippet]
    assert granite in (ROOT / "domino_triton/models/tables/dense.py").read_text("utf-8")


def test_the_models_page_has_every_family_and_preset():
    page = (DOCS / "reference/models.md").read_text("utf-8")
    assert not [name for name in (*families.FAMILIES, *presets.PRESETS) if f"`{name}`" not in page]
    assert f"[{len(families.FAMILIES)} model types]" in (ROOT / "README.md").read_text("utf-8")


def test_the_models_page_marks_the_families_without_a_score_head():
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS,
    )

    marked = re.findall(r"`(\w+)`\\\*", (DOCS / "reference/models.md").read_text("utf-8"))
    assert set(marked) == families.FAMILIES.keys() - CLASSIFIERS.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert not [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme]
