"""The real `huggingface_hub` client against the mock Hub. Imports are slow, so two processes run all steps."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import loopback_hub
import pandas as pd
import pytest
import tiny
from fresh_process import run_steps
from huggingface_hub import ModelCard
from scipy.special import expit
from speech import write_speech_clip

from rf_prompt_peft import Detector, RFPromptConfig
from rf_prompt_peft.checkpoint.history import History, LearnedTask
from rf_prompt_peft.hub.card import render_model_card

PEFT_CLASSES = """
import rf_prompt_peft
from peft import AutoPeftModel, PeftModel
from transformers import AutoModel

print(len(AutoPeftModel.from_pretrained("me/detector", revision="task-1").bank.experts))
print(len(PeftModel.from_pretrained(AutoModel.from_pretrained("me/backbone"), "me/detector", revision="task-2").bank.experts))
"""  # noqa: E501
CARD_SNIPPET = """
import re
from huggingface_hub import ModelCard

exec(re.search("```python(.*?)```", ModelCard.load("me/detector").text, re.S)[1])
"""
SHARE_EXAMPLE = f"""
import runpy, sys
sys.argv[1:] = ["third", "me/example"]
runpy.run_path({str(Path(__file__).parents[2] / "examples" / "share.py")!r})
"""
PUSH_THRESHOLD = """
from rf_prompt_peft import Detector, RFPromptError

detector = Detector.from_pretrained({source!r}, revision={revision!r})
detector.threshold = {threshold}
try:
    print(detector.push_to_hub({repo_id!r}, **{options!r}))
except RFPromptError as error:
    print(error)
"""
# Scoring caches no history.json, as in earlier releases.
SCORE_OFFLINE = """
from unittest import mock
from huggingface_hub import constants, try_to_load_from_cache
from rf_prompt_peft import Detector

assert try_to_load_from_cache("me/named", "history.json") is None
with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
    print(Detector.from_pretrained("me/named").score("recording.wav")[0].verdict)
"""


def build_push_step(source, repo_id, threshold, revision=None, **options):
    return PUSH_THRESHOLD.format(
        source=source, revision=revision, repo_id=repo_id, threshold=threshold, options=options
    )


def read_threshold(repo, revision="main"):
    return json.loads(repo.get_files(revision)["adapter_config.json"])["threshold"]


@pytest.fixture(scope="module")
def scenario(low_frame_rate_backbone, tiny_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("private-directory")
    for label, class_name in enumerate(("real", "fake")):
        (directory / class_name).mkdir()
        for index in range(10):
            write_speech_clip(directory / class_name / f"secret-{index}.wav", label, seed=(label, index))
    write_speech_clip(directory / "recording.wav", 1, seed=9)

    def build_train_command(backbone, output_dir, repo, *options):
        push_options = "--push_to_hub", "--hub_model_id", repo
        return tiny.build_train_command(tiny_dataset, backbone, output_dir, *push_options, *options)

    def build_learn_command(output_dir, *options, repo="me/detector"):
        task_options = [
            "--real",
            "real",
            "--fake",
            "fake",
            "--name",
            output_dir,
            "--output_dir",
            output_dir,
            "--num_train_epochs",
            "1",
        ]
        return ["learn", repo, *task_options, "--push_to_hub", "--hub_model_id", repo, *options]

    def build_score_command(*arguments):
        return ["score", *arguments, str(tiny_dataset), "--first_window", "--csv", "--precision", "float32"]

    with loopback_hub.serve() as hub:

        def run_client(home, **steps):
            return run_steps(steps, directory, hub.get_environment(directory / home))

        hub.repos["me/backbone"] = loopback_hub.Repo(
            False, {p.name: p.read_bytes() for p in low_frame_rate_backbone.iterdir()}
        )
        hub.repos["me/open"] = loopback_hub.Repo(private=False)
        hub.repos["me/other"] = loopback_hub.Repo(private=True, files={"README.md": b"another model"})
        hub.pending_failures = {("me/flaky", action): [loopback_hub.Failure(403)] for action in ("commit", "tag")}
        steps = run_client(
            "first-home",
            train=build_train_command("me/backbone", "run", "me/detector"),
            again=build_train_command("me/backbone", "run", "me/detector"),
            flaky=build_train_command(low_frame_rate_backbone, "local", "me/flaky", "--seed", 1),
            retry=["push", "local", "--hub_model_id", "me/flaky"],
            named=["push", "local", "--hub_model_id", "me/named", "--base_model", "me/backbone", "--public"],
            state_private=build_train_command("me/backbone", "memory", "me/memory", "--method", "memory"),
            state_public=["push", "memory", "--hub_model_id", "me/without-state", "--public"],
            state_requested=["push", "memory", "--hub_model_id", "me/with-state", "--public", "--with_state"],
            state_late=["push", "memory", "--hub_model_id", "me/without-state", "--public", "--with_state"],
            onto_private=["push", "memory", "--hub_model_id", "me/memory", "--public"],
            onto_public=["push", "run", "--hub_model_id", "me/open"],
            onto_other=["push", "run", "--hub_model_id", "me/other"],
            onto_same_task_names=["push", "local", "--hub_model_id", "me/detector"],
        )
        steps |= run_client(
            "second-home",
            learn=build_learn_command("third"),
            learn_again=build_learn_command("third"),
            fork=build_learn_command("fork", "--revision", "task-1"),
            learn_with_state=build_learn_command("more", repo="me/memory"),
            learn_without_state=build_learn_command("none", repo="me/without-state"),
            task_2=build_score_command("me/detector", "--revision", "task-2"),
            latest=build_score_command("me/detector"),
            no_revision=build_score_command("me/detector", "--revision", "task-9"),
            no_repo=build_score_command("me/absent"),
            no_adapter=build_score_command("me/other"),
            no_backbone=build_score_command("me/flaky"),
            given_backbone=build_score_command("me/flaky", "--model_name_or_path", "me/backbone"),
            peft=PEFT_CLASSES,
            snippet=CARD_SNIPPET,
            share=SHARE_EXAMPLE,
            download=["score", "me/named", "recording.wav"],
            offline=SCORE_OFFLINE,
            info=["info", "me/named", "--revision", "task-1", "--json"],
            copy_private=build_push_step("me/with-state", "me/copy", 1.5, license="mit"),
            copy_public=build_push_step("me/with-state", "me/public-copy", 1.5, public=True),
            refit=build_push_step("me/with-state", "me/with-state", -2.5, public=True),
            push_after_refit=["push", "memory", "--hub_model_id", "me/with-state", "--public"],
            reset=build_push_step("me/public-copy", "me/public-copy", 0, public=True),
            refit_earlier=build_push_step("me/detector", "me/detector", 1.5, revision="task-1"),
            refit_onto_other=build_push_step("me/with-state", "me/detector", 1.5),
        )
        return SimpleNamespace(**steps, repos=hub.repos, directory=directory)


def test_each_task_is_tagged_in_private_repository(scenario):
    assert scenario.train.status == scenario.again.status == scenario.learn.status == scenario.learn_again.status == 0
    repo = scenario.repos["me/detector"]
    assert repo.private and list(repo.refs) == ["main", "task-1", "task-2", "task-3"] and len(repo.commits) == 4
    assert [json.loads(repo.get_files(f"task-{n}")["adapter_config.json"])["num_experts"] for n in (1, 2, 3)] == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(("step", "original"), [("task_2", "run/task-2/adapter"), ("latest", "third")])
def test_downloaded_detector_reproduces_scores(
    scenario, low_frame_rate_backbone, tiny_dataset, tmp_path, step, original
):
    (tmp_path / "downloaded.csv").write_text(getattr(scenario, step).out)
    detector = Detector.from_pretrained(
        scenario.directory / original, backbone=str(low_frame_rate_backbone), precision="float32"
    )
    downloaded = pd.read_csv(tmp_path / "downloaded.csv", float_precision="round_trip")
    assert downloaded.score.tolist() == [result.score for result in detector.score(tiny_dataset, first_window=True)]
    assert scenario.task_2.out != scenario.latest.out


def test_uploads_contain_no_local_paths_or_file_names(scenario, tmp_path_factory):
    for name in ("me/detector", "me/flaky", "me/named"):
        for files in list(scenario.repos[name].commits.values())[1:]:
            assert set(files) == {"README.md", "adapter_config.json", "adapter_model.safetensors", "history.json"}
            for content in files.values():
                assert not re.search(
                    rb"secret|private-directory|train-0|" + bytes(tmp_path_factory.getbasetemp()), content
                )


def test_weights_are_uploaded_through_lfs(scenario):
    repo = scenario.repos["me/detector"]
    expected = [repo.get_files(f"task-{number}")["adapter_model.safetensors"] for number in (1, 2, 3)]
    assert list(repo.lfs_objects.values()) == expected


def test_method_state_is_public_only_on_request(scenario):
    assert set(scenario.repos["me/memory"].files) ^ set(scenario.repos["me/without-state"].files) == {
        "method.safetensors"
    }
    assert "method.safetensors" in scenario.repos["me/memory"].files
    assert "method.safetensors" in scenario.repos["me/with-state"].files
    assert "tags never move" in scenario.state_late.err and "is private" in scenario.onto_private.err


def test_push_to_hub_copies_detector_with_threshold(scenario):
    original, private, public = (scenario.repos[f"me/{name}"] for name in ("with-state", "copy", "public-copy"))
    assert scenario.copy_private.out == "me/copy\n" and private.private and not public.private
    assert read_threshold(private) == read_threshold(private, "task-2") == read_threshold(public, "task-2") == 1.5
    for name in ("adapter_model.safetensors", "history.json", "method.safetensors"):
        assert private.files[name] == original.files[name]
    assert ModelCard(private.files["README.md"].decode()).data.license == "mit"
    assert not any("method.safetensors" in files for files in public.commits.values())
    assert json.loads(public.files["adapter_config.json"])["base_model_name_or_path"] == "me/backbone"


def test_threshold_of_existing_repository_changes_only_on_main_branch(scenario):
    repo = scenario.repos["me/with-state"]
    assert scenario.push_after_refit.status == 0
    assert (read_threshold(repo), read_threshold(repo, "task-2")) == (-2.5, 0)
    assert read_threshold(scenario.repos["me/public-copy"]) == 0


def test_threshold_of_another_detector_is_not_pushed(scenario):
    assert "threshold was not pushed" in scenario.refit_earlier.err
    assert "holds another model" in scenario.refit_onto_other.out
    assert read_threshold(scenario.repos["me/detector"]) == 0


def test_cached_detector_scores_offline_without_history(scenario):
    assert scenario.offline.out.split() == scenario.download.out.splitlines()[1].split()[:1]


def test_info_downloads_history(scenario):
    info = json.loads(scenario.info.out)
    assert (info["backbone"], info["method"], info["tasks"]) == ("me/backbone", "rf_prompt", ["t1"])


def test_learn_from_hub_requires_method_state(scenario):
    assert scenario.learn_with_state.status == 0 and "task-3" in scenario.repos["me/memory"].refs
    assert "lacks method.safetensors" in scenario.learn_without_state.err


def test_local_backbone_must_be_passed_or_replaced_by_hub_id(scenario):
    assert scenario.no_backbone.status == 1 and "--model_name_or_path" in scenario.no_backbone.err
    assert scenario.given_backbone.status == 0
    assert b'"me/backbone"' in scenario.repos["me/named"].files["adapter_config.json"]
    assert not scenario.repos["me/named"].private


def test_failed_push_keeps_results_and_can_be_retried(scenario):
    assert scenario.flaky.status == 1 and (scenario.directory / "local" / "results.json").exists()
    assert scenario.flaky.err.count("Pushing to me/flaky failed") == 2
    assert f"rf-prompt push {scenario.directory / 'local'} --hub_model_id me/flaky" in scenario.flaky.err
    repo = scenario.repos["me/flaky"]
    assert (
        scenario.retry.status == 0 and list(repo.refs.values())[1:] == list(repo.commits)[1:] and len(repo.refs) == 3
    )


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("onto_public", "exists and is public"),
        ("onto_other", "holds another model"),
        ("onto_same_task_names", "holds another model"),
        ("fork", "holds another model"),
        ("no_revision", "no revision 'task-9'"),
        ("no_repo", "nor a Hub repository"),
        ("no_adapter", "holds no adapter"),
    ],
)
def test_conflicting_or_missing_repository_is_rejected(scenario, step, message):
    assert getattr(scenario, step).status == 1 and message in getattr(scenario, step).err
    assert len(scenario.repos["me/open"].commits) == len(scenario.repos["me/other"].commits) == 1


def test_peft_classes_load_revision(scenario):
    assert scenario.peft.out.split() == ["1", "2"]


def test_share_example_pushes_and_reloads(scenario):
    assert scenario.share.out == "me/example has 3 experts\n" and "task-3" in scenario.repos["me/example"].refs


def test_model_card_lists_backbone_tasks_and_eers(scenario):
    card = ModelCard(scenario.repos["me/detector"].files["README.md"].decode())
    row = json.loads((scenario.directory / "run" / "results.json").read_text())["eer_matrix"][1]
    assert card.data.base_model == "me/backbone" and card.data.library_name == "peft"
    text = re.sub(" +", " ", card.text)
    assert f"| 2 | {row[0]:.2f} | {row[1]:.2f} | - |" in text and "| 2 | t2 | 1 |" in text and "| 3 | third |" in text


def test_model_card_snippet_scores_recording(scenario):
    path, verdict, fake_probability, score = scenario.snippet.out.split()
    assert path == "recording.wav" and verdict in ("real", "fake")
    assert float(fake_probability) == pytest.approx(expit(-float(score)), abs=1e-6)


def test_model_card_escapes_task_name():
    history = History("rf_prompt", [LearnedTask("<b>|[a](b)\n# `c` _d_ b0_e")])
    card = render_model_card("me/detector", RFPromptConfig(), history, {"license": "mit"})
    name = next(line for line in card.splitlines() if re.match(r"\| 1 +\|", line)).split("|")[2]
    assert not re.search(r"[<>\[\]`]|_d", name) and name.rstrip().endswith("b0_e")


def test_model_card_does_not_reformat_numeric_task_name():
    history = History("rf_prompt", [LearnedTask("1.5", dev_eer=2.0)])
    card = render_model_card("me/detector", RFPromptConfig(), history, {"license": "mit"})
    assert "| 1 | 1.5 | - | 2.00 |" in re.sub(" +", " ", card)
