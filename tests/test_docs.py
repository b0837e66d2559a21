"""The docs' figures are the results files', and the code that they point to exists."""

import json
import re
import shutil

import pytest

from bench import tables
from domino_triton.models import families, presets
from tests.command import ROOT


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_tables_follow_the_results(page, tmp_path):
    text = page.read_text("utf-8")
    assert tables.filled(text) == text
    shutil.copytree(tables.RESULTS, tmp_path, dirs_exist_ok=True)
    results = json.loads((tmp_path / "step.json").read_text())
    results["headline"] |= {"llama3-8b.nvls.over_megatron": 9.876, "gpt3-13b.over_domino": 5.432}
    results["layers"]["llama3-8b.nvls"] = results["layers"]["llama3-8b"] | {"commit": "abc1234"}
    (tmp_path / "step.json").write_text(json.dumps(results))
    changed = tables.filled(text, tmp_path)
    assert re.search(r"\| 9.88 \|.*NVLS \| H200 \| abc1234", changed) and re.search(
        r"\| 5.43 \|.*\| ring \|", changed
    )
    assert "not measured" not in tables.MARKED.search(text)[0]


def test_the_tour_names_real_files_and_functions():
    places = re.findall(
        r"`([\w/]+\.py): ([\w.]+)`", (ROOT / "docs/architecture.md").read_text("utf-8")
    )
    assert len(places) > 30
    for file, name in places:
        source = (ROOT / "domino_triton" / file).read_text()
        assert all(re.search(rf"(class|def) {part}\b", source) for part in name.split(".")), (
            file,
            name,
        )


def test_the_models_page_has_every_family_and_preset_and_a_real_entry():
    page = (ROOT / "docs/models.md").read_text("utf-8")
    assert all(f"`{name}`" in page for name in (*families.FAMILIES, *presets.PRESETS))
    assert (
        re.findall(r"```py\n(.*?)```", page, re.DOTALL)[0]
        in (ROOT / "domino_triton/models/families.py").read_text()
    )
    assert f"[{len(families.FAMILIES)} model types]" in (ROOT / "README.md").read_text("utf-8")


def test_links_between_pages_lead_somewhere():
    for page in ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md"):
        for file, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
                assert anchor in [
                    re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
                ], (
                    page.name,
                    anchor,
                )
