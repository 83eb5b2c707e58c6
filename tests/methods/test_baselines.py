"""The specified losses and gradient updates of the baseline methods."""

import copy
import math
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import get_peft_model
from torch.testing import assert_close

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.methods import EWC, OWM, RAWM, RWM, KAPrompt, Lesson, LwF, RegO, Sequential
from rf_prompt_peft.methods.baselines.last_layer import StepBatch, compute_complement, compute_task_weights
from rf_prompt_peft.training import ContinualArguments
from rf_prompt_peft.training.learner import Learner


@pytest.fixture
def learn_tasks(tiny_dataset, tmp_path):
    """A function that learns `task_count` tasks, and returns the next task's `Lesson`."""
    tasks = load_tasks(str(tiny_dataset))
    digests = compute_audio_digests(clip.path for task in tasks for clip in task.train + task.dev)

    def learn_first_tasks(method, task_count=1):
        settings = {"num_train_epochs": 1, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
        args = ContinualArguments(str(tmp_path), precision="float32", use_cpu=True, disable_tqdm=True, **settings)
        model = get_peft_model(tiny.create_backbone(**tiny.LOW_FRAME_RATE), RFPromptConfig(prompts=method.prompts))
        learner = Learner(model, method, args, digests)
        for index in range(task_count):
            learner.learn_task(tasks[index], index, tmp_path / f"{id(method)}-{index}")
        return Lesson(learner.model, tasks[task_count % 2], task_count, learner.features)

    return learn_first_tasks


def copy_head_state(lesson):
    return copy.deepcopy(lesson.model.layer.head.state_dict())


def compute_extra_loss(method, lesson):
    batch = next(lesson.features.batches(lesson.task.train))
    outputs = lesson.model(**batch)
    return (method.loss(lesson.model, batch, outputs) - outputs.loss).item(), batch, outputs


def create_step_batch(labels, logits=None, readouts=None):
    logits = torch.zeros(len(labels), 2) if logits is None else logits
    return StepBatch(torch.randn(len(labels), 160) if readouts is None else readouts, logits, torch.tensor(labels))


def test_sequential_does_not_change_backbone(learn_tasks):
    def run_backbone(lesson):
        with lesson.model.disable_adapter():
            return lesson.model(tiny.create_inputs()).last_hidden_state

    assert run_backbone(learn_tasks(Sequential(), 2)).equal(run_backbone(learn_tasks(Sequential(), 0)))


def test_ewc_penalty_is_importance_weighted_squared_drift(learn_tasks):
    lesson = learn_tasks(method := EWC())
    method.before_task(lesson)
    assert compute_extra_loss(method, lesson)[0] == 0
    # A learned importance can be so small that the penalty is lost in the rounding of the cross-entropy.
    method.state["importance"][-1] = 0.25
    lesson.model.layer.head.classifier.bias.data[-1] += 2
    assert compute_extra_loss(method, lesson)[0] == pytest.approx(100 / 2 * 0.25 * 2**2, rel=1e-5)


def test_ewc_accumulates_squared_gradients_without_changing_head(learn_tasks):
    lesson = learn_tasks(method := EWC())
    before, earlier = copy_head_state(lesson), method.state["importance"]
    lesson.model.train()
    method.after_task(lesson)
    assert_close(copy_head_state(lesson), before, atol=0, rtol=0)
    _, batch, outputs = compute_extra_loss(Sequential(), lesson)
    bias_gradient = (outputs.logits.softmax(dim=1) - F.one_hot(batch["labels"])).mean(dim=0)
    assert_close(method.state["importance"][-2:], earlier[-2:] + bias_gradient.square())


def test_lwf_distills_from_previous_head(learn_tasks):
    lesson = learn_tasks(method := LwF())
    method.before_task(lesson)
    initial_loss, _, teacher_outputs = compute_extra_loss(method, lesson)
    assert initial_loss == pytest.approx(0, abs=1e-6)
    lesson.model.layer.head.classifier.bias.data[0] += 3
    loss, _, outputs = compute_extra_loss(method, lesson)
    teacher, student = (teacher_outputs.logits / 2).softmax(dim=1), (outputs.logits / 2).softmax(dim=1)
    assert loss == pytest.approx(4 * (teacher * (teacher / student).log()).sum(dim=1).mean().item(), rel=1e-4)


def test_lwf_teacher_is_frozen_during_training(learn_tasks):
    learn_tasks(method := LwF(), 2)
    assert_close(method.teacher.state_dict(), copy_head_state(learn_tasks(Sequential())), atol=0, rtol=0)


def test_rawm_without_projector_equals_lwf(learn_tasks):
    class Unprojected(RAWM):
        def modify_gradient(self, gradient, batch):
            return gradient

    assert_close(
        copy_head_state(learn_tasks(Unprojected(), 2)), copy_head_state(learn_tasks(LwF(), 2)), atol=0, rtol=0
    )


def test_owm_projector_is_updated_from_second_task(learn_tasks):
    learn_tasks(first := OWM())
    assert first.state["projector"].equal(torch.eye(160))
    learn_tasks(second := OWM(), 2)
    projector = second.state["projector"]
    assert_close(projector, projector.T)
    assert projector.norm().item() == pytest.approx(1)
    assert compute_complement(projector).norm().item() == pytest.approx(1, abs=1e-4)


def test_complement_matches_its_definition():
    projector = torch.tensor([1, 1e-2, 1e-5, 1e-9], dtype=torch.float64).diag()
    gram = projector.T @ projector + 1e-10 * torch.eye(4, dtype=torch.float64)
    expected = torch.eye(4) - projector @ torch.linalg.solve(gram, projector.T)
    assert_close(compute_complement(projector), expected / expected.norm(), atol=1e-6, rtol=0)


def test_complement_is_zero_if_rounded_system_is_singular():
    assert not compute_complement(torch.full((2, 2), 0.5, dtype=torch.float64)).any()


def test_owm_update_attenuates_readout_direction(learn_tasks):
    lesson = learn_tasks(method := OWM())
    method.before_task(lesson)
    readout, other = 3 * torch.eye(160)[0], torch.eye(160)[1]
    modified = method.modify_gradient(
        torch.stack([readout / 3, other]), create_step_batch([0], readouts=readout[None])
    )
    assert (modified[0].norm() / modified[1].norm()).item() == pytest.approx(1 / (1 + 9))


def test_rawm_beta_is_smoothed_class_ratio():
    assert [RAWM().compute_beta(create_step_batch(labels)).item() for labels in ([0, 0, 0, 1], [0, 0], [1])] == [
        2,
        3,
        0.5,
    ]


def test_rwm_beta_is_one_when_balanced_and_inverts_with_labels():
    assert RWM().compute_beta(create_step_batch([0, 1, 0, 1])).item() == pytest.approx(1)
    logits = torch.tensor([2.0, 0.5, 1.0])[:, None].expand(-1, 2)
    beta, swapped = (RWM().compute_beta(create_step_batch(labels, logits)).item() for labels in ([0, 0, 1], [1, 1, 0]))
    assert beta > 1
    assert beta * swapped == pytest.approx(1)


def test_rwm_beta_uses_true_class_logits():
    # The softmax of the true classes' logits is (3/4, 1/4), and that of the other logits is uniform.
    logits = torch.tensor([[math.log(3), 5.0], [5.0, 0.0]])
    expected = math.tan(math.pi / 4 + (math.asin(3 / 4) - math.asin(1 / 4)) / 2)
    assert RWM().compute_beta(create_step_batch([0, 1], logits)).item() == pytest.approx(expected)


def test_rego_masks_select_important_weights_by_class(learn_tasks):
    lesson = learn_tasks(method := RegO())
    model, clips = lesson.model.eval(), lesson.task.train
    method.after_task(lesson)
    for label, mask in enumerate(method.state["masks"][-1]):
        batch = next(lesson.features.batches([clip for clip in clips if clip.label == label]))
        importance = torch.autograd.grad(model(**batch).loss, model.layer.head.classifier.weight)[0].square()
        assert importance[mask].min() > importance[~mask].max() * 0.999


def test_ka_prompt_adds_previous_head_loss_on_mixed_prefix(learn_tasks):
    lesson = learn_tasks(method := KAPrompt())
    model, layer = lesson.model.eval(), lesson.model.layer
    method.before_task(lesson)
    batch, old, new = next(lesson.features.batches(lesson.task.train)), *layer.prompts.experts
    with torch.no_grad():
        # The expected loss is the previous task's model's, with a prefix halfway to the new task's.
        update, original = torch.randn_like(old), old.clone()
        for prefix in (old, new):
            prefix += update / 2
        expected = model(**batch).loss.item()
        old.copy_(original)
        new.copy_(original + update)
        layer.prompts.shared += 1
        layer.head.classifier.weight += 1
        assert compute_extra_loss(method, lesson)[0] == pytest.approx(expected, abs=1e-4)


def test_rego_task_weights_increase_with_recency():
    assert compute_task_weights(1) == pytest.approx([1])
    assert compute_task_weights(2) == pytest.approx([0.382, 0.618], abs=1e-3)
    assert compute_task_weights(3) == pytest.approx([0.161, 0.296, 0.544], abs=1e-3)
    assert compute_task_weights(4)[0] == pytest.approx(0.072, abs=1e-3)


def test_rego_projects_gradient_by_region(learn_tasks):
    lesson = learn_tasks(method := RegO())
    assert all(70 <= count <= 80 for count in method.state["masks"].sum(dim=(2, 3)).flatten())
    method.state["masks"] = torch.rand(1, 2, 2, 160) < 0.5
    method.before_task(lesson)
    (real, fake), last = method.state["masks"][0], method.state["last_gradient"]
    assert (real & ~fake).any() and (fake & ~real).any() and (real & fake).any()

    modified = method.modify_gradient(2 * last, create_step_batch([0, 0, 0, 1]))
    factors = torch.where(fake, 0.75 * real, 1)
    assert_close(modified, factors * 2 * last)
    assert method.state["last_gradient"].equal(modified)
    gradient = torch.randn(2, 160)
    assert method.modify_gradient(gradient, create_step_batch([0, 1]))[~(real | fake)].equal(gradient[~(real | fake)])


def test_rego_drops_first_task_region_after_four_tasks():
    model, method = get_peft_model(tiny.create_backbone(), RFPromptConfig(prompts="none")), RegO()
    for task_count, is_kept in ((3, True), (4, False)):
        method.state["masks"] = torch.zeros(task_count, 2, 2, 160, dtype=torch.bool)
        method.state["masks"][0, 0, 0, 0] = True
        method.before_task(SimpleNamespace(model=model, index=task_count))
        assert method.real_region[0, 0].item() is is_kept
