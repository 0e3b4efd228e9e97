"""The manual's links lead somewhere, and its lists agree with the code."""

import re
from pathlib import Path

from shardwise._train.recipe_file import _KEYS, load_recipe

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links_in(page):
    """The file and the anchor, if any, of each relative link."""
    for link in re.findall(r"\]\(([^):]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in [README, *PAGES]
        for target, anchor in links_in(page)
        if not target.exists() or (anchor and anchor not in anchors_in(target))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    assert {page.resolve() for page in PAGES} <= {target for target, _ in links_in(README)}


def test_some_page_links_each_example():
    linked = {target for page in [README, *PAGES] for target, _ in links_in(page)}
    examples = [*ROOT.glob("examples/*.py"), *ROOT.glob("examples/recipes/*.yaml")]
    assert {path.resolve() for path in examples} <= linked


def test_the_cpp_page_lists_the_public_headers():
    def headers_in(path):
        return set(re.findall(r"\w+/\w+\.h\b", (ROOT / path).read_text()))

    assert headers_in("docs/cpp.md") == headers_in("cmake/Install.cmake")


def test_the_settings_that_other_trainers_map_to_exist():
    rows = (
        line.split("|") for line in (ROOT / "docs" / "from-axolotl.md").read_text().splitlines()
    )
    ours = {key for row in rows if len(row) == 5 for key in re.findall(r"`(\w+\.[\w.]+)", row[3])}
    assert len(ours) > 30
    assert ours <= {*_KEYS, "model.lora"}


def test_the_recipe_page_has_every_key_and_its_default(tmp_path):
    text = (ROOT / "docs" / "recipe.md").read_text()
    defaults = dict(re.findall(r"^\| `([\w.]+)` \| `?(.*?)`? \|", text, re.MULTILINE))
    assert defaults.keys() == {*_KEYS, "model.lora"}

    path = tmp_path / "recipe.yaml"
    path.write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    spelt_out = [f"--{key}={defaults[key]}" for key in _KEYS if defaults[key] != "required"]
    assert load_recipe(path, spelt_out) == load_recipe(path, ["--model.lora={}"])
