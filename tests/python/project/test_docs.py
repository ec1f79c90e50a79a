"""The examples in the manual run as they are printed."""

import re

import pytest

import mezzo
from toys import REPOSITORY

GPU_PAGE = REPOSITORY / "docs" / "gpu.md"
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


CPU_EXAMPLES = [page for page in PAGES if blocks(page, "python") and page != GPU_PAGE]


@pytest.mark.parametrize("page", CPU_EXAMPLES, ids=lambda page: page.name)
def test_python_examples_run_and_print_what_they_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)$", code, re.MULTILINE)


@pytest.mark.usefixtures("device")
@pytest.mark.only_on("cuda")
def test_the_example_of_a_cuda_graph_takes_every_step():
    exec("\n".join(blocks(GPU_PAGE, "python")), names := {})
    assert [state["step"] for state in names["optimizer"].state.values()] == [12, 12]


def test_the_example_policy_loads(tmp_path):
    (text,) = blocks(REPOSITORY / "docs" / "policy.md", "toml")
    (tmp_path / "policy.toml").write_text(text)
    assert "with fp32 output" in mezzo.Policy.load(tmp_path / "policy.toml").explain("aten::bmm")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"


@pytest.mark.parametrize("name", ["architecture.md", "design.md"])
def test_the_files_that_the_map_names_exist(name):
    text = (REPOSITORY / "docs" / name).read_text()
    folders = ("include", "policies", "python", "scripts", "src", "tests")
    paths = [path.as_posix() for folder in folders for path in (REPOSITORY / folder).rglob("*")]
    named = re.findall(r"`([\w/]+\.(?:cc|h|py|toml)|(?:src|tests)/[\w/]+)`", text)
    assert [each for each in named if not any(p.endswith(f"/{each}") for p in paths)] == []
