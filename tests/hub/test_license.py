"""The license in a pushed detector's card."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import loopback_hub
import pytest
from formats import make
from fresh_process import run_steps
from huggingface_hub import ModelCard

from rf_prompt_peft.checkpoint import DetectorCheckpoint, History
from rf_prompt_peft.checkpoint.history import LearnedTask
from rf_prompt_peft.hub.license import resolve_license

RUN = make.HERE / "v2/run"
MIT_CARD = b"---\nlicense: mit\n---\n"
INITIAL_FILES = {
    "mit": {".gitattributes": b"*.bin filter=lfs", "README.md": MIT_CARD},
    "custom": {
        "README.md": b"---\nlicense: other\nlicense_name: own\nlicense_link: LICENSE\n---\n",
        "LICENSE": b"Own",
    },
    "overridden": {"README.md": b"---\nlicense: other\nlicense_name: own\n---\n"},
    "derived": {"README.md": MIT_CARD},
    "with-text": {"README.md": MIT_CARD + b"# Another model"},
    "with-metadata": {"README.md": b"---\nlicense: mit\ntags: [text]\n---\n"},
    "with-weights": {"README.md": MIT_CARD, "model.safetensors": b"weights"},
}


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    directory = tmp_path_factory.mktemp("license")
    derived = shutil.copytree(RUN / "adapter", directory / "derived")
    history = DetectorCheckpoint(derived).read_history()
    history.tasks[0] = replace(history.tasks[0], name="pretrained")
    (derived / "history.json").write_text(history.to_json())

    def build_push_command(name, *options, source=RUN):
        return ["push", str(source), "--hub_model_id", f"me/{name}", *options]

    steps = {name: build_push_command(name) for name in ("default", "changed", *INITIAL_FILES)} | {
        "overridden": build_push_command("overridden", "--license", "apache-2.0"),
        "derived": build_push_command("derived", source=derived),
        "change": build_push_command("changed", "--license", "mit"),
        "repeat": build_push_command("changed"),
        "relicensed": build_push_command("relicensed", "--license", "mit", source=derived),
        "malformed": build_push_command("malformed", "--license", "MIT License"),
        "unlisted": build_push_command("unlisted", "--license", "unlisted"),
    }
    with loopback_hub.serve() as hub:
        hub.repos |= {f"me/{name}": loopback_hub.Repo(True, files) for name, files in INITIAL_FILES.items()}
        outcomes = run_steps(steps, directory, hub.get_environment(directory / "home"))

    def read_card(name, revision="main"):
        return ModelCard(hub.repos[f"me/{name}"].get_files(revision)["README.md"].decode())

    return SimpleNamespace(outcomes=outcomes, repos=hub.repos, read_card=read_card)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("default", ("unknown", None, None)),
        ("mit", ("mit", None, None)),
        ("custom", ("other", "own", "LICENSE")),
        ("overridden", ("apache-2.0", None, None)),
    ],
)
def test_card_has_requested_or_existing_or_default_license(scenario, name, expected):
    assert scenario.outcomes[name].status == 0, scenario.outcomes[name].err
    for card in (scenario.read_card(name, "task-1"), scenario.read_card(name, "task-2")):
        assert (card.data.license, card.data.license_name, card.data.license_link) == expected
        assert "CC BY-SA" not in card.text


@pytest.mark.parametrize("name", ["with-text", "with-metadata", "with-weights"])
def test_repository_with_more_than_license_is_rejected(scenario, name):
    assert "holds another model" in scenario.outcomes[name].err
    assert scenario.repos[f"me/{name}"].files == INITIAL_FILES[name]


def test_license_of_published_detector_changes_only_on_main_branch(scenario):
    assert scenario.outcomes["change"].status == scenario.outcomes["repeat"].status == 0
    tagged, latest = scenario.read_card("changed", "task-2"), scenario.read_card("changed")
    assert tagged.data.license == "unknown"
    assert str(latest) == str(tagged).replace("license: unknown", "license: mit")


def test_descendant_of_pretrained_detector_has_its_license_and_credit(scenario):
    card = scenario.read_card("derived")
    assert card.data.license == "cc-by-sa-4.0" and "derived from `pretrained`" in card.text
    assert "'mit' is replaced by cc-by-sa-4.0" in scenario.outcomes["derived"].err


def test_merged_pretrained_detector_determines_license():
    history = History("memory", [LearnedTask("own"), LearnedTask("pretrained")])
    assert resolve_license(None, history, None) == {"license": "cc-by-sa-4.0"}


@pytest.mark.parametrize(
    ("name", "message"), [("relicensed", "applies to derived works"), ("malformed", "not a Hub license identifier")]
)
def test_invalid_license_is_rejected_before_repository_is_created(scenario, name, message):
    assert scenario.outcomes[name].status == 1 and message in scenario.outcomes[name].err
    assert f"me/{name}" not in scenario.repos


def test_license_that_hub_rejects_is_reported_with_its_reason(scenario):
    assert (
        scenario.outcomes["unlisted"].status == 1 and '"license" must be one of' in scenario.outcomes["unlisted"].err
    )
