import dataclasses

import pytest
from transformers import Trainer

from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.training import ContinualArguments, RunArguments, publishing, run_continual

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def args(tmp_path):
    return ContinualArguments(str(tmp_path), use_cpu=True, precision="float32", max_steps=1, disable_tqdm=True)


@pytest.mark.parametrize(
    ("enable_push", "is_public"),
    [
        (lambda args: dataclasses.replace(args, push_to_hub=True, hub_model_id="me/detector"), False),
        (lambda args: args.set_push_to_hub("me/detector"), False),
        (lambda args: args.set_push_to_hub("me/detector", private_repo=False), True),
    ],
    ids=["replace", "set_push_to_hub", "public"],
)
def test_only_publisher_pushes_and_default_is_private(
    args, tiny_dataset, tiny_backbone, monkeypatch, enable_push, is_public
):
    pushes = []
    monkeypatch.setattr(publishing, "push_detectors", lambda *arguments: pushes.append(arguments))
    for name in ("init_hf_repo", "push_to_hub"):
        monkeypatch.setattr(Trainer, name, lambda *_, **__: pytest.fail("Trainer accessed the Hub."))
    args = enable_push(args)
    run_continual(RunArguments(str(tiny_dataset), model_name_or_path=str(tiny_backbone)), args)
    assert args.push_to_hub
    assert [[adapter.parent.name for adapter in adapters] for adapters, _ in pushes] == [["task-1"], ["task-2"]]
    assert [destination.public for _, destination in pushes] == [is_public] * 2


def test_license_is_validated_before_training_and_kept_in_push_command(args, tmp_path):
    args = dataclasses.replace(args, push_to_hub=True, hub_model_id="me/detector", hub_license="mit")
    assert publishing.Publisher(args).destination.format_push_command(tmp_path).endswith("--license mit")
    with pytest.raises(InvalidArgumentError, match="not a Hub license identifier"):
        publishing.Publisher(dataclasses.replace(args, hub_license="MIT"))


def test_unsupported_value_from_setter_is_rejected(args):
    with pytest.raises(InvalidArgumentError, match="hub_revision"):
        publishing.Publisher(args.set_push_to_hub("me/detector", revision="draft"))
