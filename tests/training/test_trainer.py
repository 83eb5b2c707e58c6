import copy

import pytest
import tiny
import torch
from peft import get_peft_model
from recipe import Recipe
from torch.testing import assert_close

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.features.cache import FeatureCache
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.features.store import FeatureStore
from rf_prompt_peft.methods import Method
from rf_prompt_peft.methods.base import Lesson
from rf_prompt_peft.training import ContinualArguments, TaskTrainer
from rf_prompt_peft.training.learner import Learner


@pytest.fixture
def task(tiny_dataset):
    return load_tasks(str(tiny_dataset))[0]


@pytest.fixture
def digests(task):
    return compute_audio_digests(clip.path for clip in task.train + task.dev)


@pytest.fixture
def create_arguments(tmp_path):
    defaults = {"precision": "float32", "use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 4}
    return lambda **options: ContinualArguments(str(tmp_path), **(defaults | options))


@pytest.fixture
def model():
    return get_peft_model(tiny.create_backbone(**tiny.LOW_FRAME_RATE), RFPromptConfig())


class RecordingMethod(Method):
    """Records its hook calls. Its step count is state that must be restored with the weights."""

    def __init__(self):
        self.calls, self.steps, self.real_prompts, self.gradients = [], 0, [], []

    def before_task(self, lesson):
        self.calls.append("before_task")

    def loss(self, model, inputs, outputs):
        self.calls.append("loss")
        return outputs.loss

    def after_backward(self, model):
        self.calls.append("after_backward")
        self.gradients.append(model.bank.real.grad.clone())

    def after_step(self, model):
        self.calls.append("after_step")
        self.steps += 1
        self.real_prompts.append(model.bank.real.detach().clone())

    def after_task(self, lesson):
        self.calls.append("after_task")

    def state_dict(self):
        return {"steps": torch.tensor(self.steps)}

    def load_state_dict(self, state):
        self.steps = int(state["steps"])


def test_step_matches_reference_implementation(task, digests, create_arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda tensor, *_: tensor)
    # In float32, the head's batch normalization amplifies rounding differences to the size of the weight decay.
    monkeypatch.setattr("rf_prompt_peft.features.store.speed_up", lambda *_: None)
    backbones = [tiny.create_backbone(**tiny.LOW_FRAME_RATE).double() for _ in range(2)]
    for backbone in backbones:
        backbone.feature_extractor.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    model = get_peft_model(backbones[0], RFPromptConfig()).double()
    model.add_expert(torch.randn(3, 64_600))
    recipe, initial_prompt = Recipe(backbones[1], model), model.bank.real.detach().clone()
    optimizer = recipe.create_optimizer()
    recipe.train_epoch(optimizer, task.train, 8)

    args = create_arguments(num_train_epochs=1, per_device_train_batch_size=8, train_sampling_strategy="sequential")
    trainer = Learner(model, Method(), args, digests).learn_task(task, 0, tmp_path)
    for actual, expected in ((model.bank.real, recipe.real), (model.bank.experts[1], recipe.new_expert)):
        # The first moment holds the gradient together with the coupled weight decay.
        assert_close(
            trainer.optimizer.state[actual]["exp_avg"], optimizer.state[expected]["exp_avg"], atol=1e-7, rtol=0
        )
        assert (actual - expected).abs().quantile(0.99) < 1e-6
    assert (model.bank.real - initial_prompt).abs().median() > 9e-5


@pytest.mark.parametrize(
    ("dev_metrics", "best_epoch"),
    [
        ([(30, 0.1), (20, 0.9), (25, 0.1)], 2),
        ([(20, 0.5), (20, 0.4), (20, 0.45)], 2),
        ([(20, 0.5), (20, 0.5), (20, 0.5)], 1),
        ([(30, 0.1), (20, 0.9), (20, 0.8)], 3),
    ],
    ids=["lowest EER", "then lowest loss", "then earliest", "loss of tied epochs only"],
)
def test_task_ends_with_best_epoch(
    model, task, digests, create_arguments, tmp_path, monkeypatch, dev_metrics, best_epoch
):
    evaluation_loop, dev_metrics = TaskTrainer.evaluation_loop, iter(dev_metrics)

    def evaluate_with_given_metrics(*args, **kwargs):
        output = evaluation_loop(*args, **kwargs)
        output.metrics["eval_eer"], output.metrics["eval_loss"] = next(dev_metrics)
        return output

    monkeypatch.setattr(TaskTrainer, "evaluation_loop", evaluate_with_given_metrics)
    method = RecordingMethod()
    Learner(model, method, create_arguments(num_train_epochs=3), digests).learn_task(task, 0, tmp_path)
    assert method.calls == ["before_task", *["loss", "after_backward", "after_step"] * 6, "after_task"]
    assert method.steps == 2 * best_epoch and model.bank.real.equal(method.real_prompts[2 * best_epoch - 1])


@pytest.mark.parametrize(("options", "final_step"), [({"max_steps": 1}, 1), ({"num_train_epochs": 1}, 2)])
@pytest.mark.parametrize("passes_path", [True, False])
def test_resuming_finished_checkpoint_stops_at_requested_step(
    model, task, digests, create_arguments, tmp_path, options, final_step, passes_path
):
    lesson = Lesson(model, task, 0, FeatureStore(model, digests, FeatureCache(), "float32"))
    TaskTrainer(lesson, Method(), create_arguments(max_steps=1)).train()
    checkpoint = str(tmp_path / "checkpoint-1") if passes_path else True
    assert TaskTrainer(lesson, Method(), create_arguments(**options)).train(checkpoint).global_step == final_step


def test_accumulated_gradients_are_averaged(model, task, digests, create_arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda tensor, *_: tensor)
    task.train[4:] = task.train[:4]
    gradients = []
    for steps in (1, 2):
        method = RecordingMethod()
        args = create_arguments(
            num_train_epochs=1, gradient_accumulation_steps=steps, train_sampling_strategy="sequential"
        )
        Learner(copy.deepcopy(model), method, args, digests).learn_task(task, 0, tmp_path / str(steps))
        gradients.append(method.gradients[0])
    assert_close(*gradients)


def test_method_can_learn_without_epochs(model, task, digests, create_arguments, tmp_path):
    class SinglePassMethod(Method):
        def learn(self, lesson, train):
            self.labels = [batch["labels"] for batch in lesson.features.batches(lesson.task.train)]

    method, before = SinglePassMethod(), model.bank.real.detach().clone()
    learner = Learner(model, method, create_arguments(), digests)
    learner.learn_task(task, 0, tmp_path)
    assert torch.cat(method.labels).tolist() == [clip.label for clip in task.train]
    assert model.bank.real.equal(before) and learner.score_clips(task.dev).shape == (4,)


@pytest.mark.parametrize(("requested", "expected"), [(None, True), (False, False)])
def test_activation_checkpointing_defaults_to_model_size(
    model, task, digests, create_arguments, tmp_path, monkeypatch, requested, expected
):
    monkeypatch.setattr("rf_prompt_peft.training.learner.needs_activation_checkpointing", lambda *_: True)
    args = create_arguments(max_steps=1, activation_checkpointing=requested)
    assert (
        Learner(model, Method(), args, digests).learn_task(task, 0, tmp_path).args.activation_checkpointing is expected
    )


def test_non_default_adapter_name_is_rejected(task, digests, create_arguments):
    model = get_peft_model(tiny.create_backbone(**tiny.LOW_FRAME_RATE), RFPromptConfig(), adapter_name="other")
    lesson = Lesson(model, task, 0, FeatureStore(model, digests, FeatureCache(), "float32"))
    with pytest.raises(InvalidArgumentError, match="named 'default'"):
        TaskTrainer(lesson, Method(), create_arguments())
