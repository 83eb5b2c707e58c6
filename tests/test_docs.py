"""The documentation's snippets run, its links resolve, and its API reference is current."""

import json
import re
import shutil
from pathlib import Path

import generate_api
import pytest
from speech import write_speech_clip

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/formats/v1"
BACKBONE = "facebook/wav2vec2-base-960h"
DOCUMENTS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read_prose(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.S)


def find_anchors(path):
    """Return the anchors that GitHub derives from the headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(path), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("document", ["README.md", "docs/scoring.md"])
def test_snippets_run(document, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # A stored tiny detector and its backbone substitute for the real ones, under the paths that the snippets use.
    shutil.copytree(FIXTURES / "backbone", BACKBONE)
    config_path = Path(shutil.copytree(FIXTURES / "run/adapter", "runs/demo/adapter"), "adapter_config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_bytes()) | {"base_model_name_or_path": BACKBONE}))
    monkeypatch.setattr("rf_prompt_peft.checkpoint.detector_checkpoint.PRETRAINED_DIRECTORY", config_path.parent)
    write_speech_clip("recording.wav", 1, seed=0)
    Path("real").mkdir()
    for seed in range(20):
        write_speech_clip(f"real/{seed}.wav", 0, seed)

    namespace = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / document).read_text(encoding="utf-8"), re.S):
        exec(snippet, namespace)
    assert re.search(r"(real|fake) \d", capsys.readouterr().out)


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda path: path.name)
def test_relative_links_resolve(document):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(document)):
        relative_path, _, anchor = link.partition("#")
        target = document.parent / relative_path if relative_path else document
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_api_reference_is_current():
    assert generate_api.OUTPUT_PATH.read_text(encoding="utf-8") == generate_api.render_reference(), "Run `make docs`."


def test_public_functions_document_their_parameters():
    """A parameter is documented under `Args`, or named in backticks in the docstring's text."""
    undocumented = []
    for definitions in generate_api.find_public_definitions().values():
        for name, definition in definitions.items():
            if definition.is_function:
                docstring = definition.docstring.value if definition.docstring else ""
                undocumented += [
                    f"{name}({parameter.name})"
                    for parameter in generate_api.get_parameters(definition)
                    if not re.search(rf"^    \**{parameter.name}:|`{parameter.name}`", docstring, re.M)
                ]
    assert not undocumented, f"Undocumented parameters: {', '.join(undocumented)}"
