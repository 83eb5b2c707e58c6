"""The expert bank's initialization, routing and losses."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.adapter.prompts.bank import PromptBank

NUM_LAYERS, HIDDEN_SIZE = 3, 32


def create_bank(expert_count=1, **settings):
    torch.manual_seed(0)
    encoder = SimpleNamespace(config=SimpleNamespace(hidden_size=HIDDEN_SIZE))
    bank = PromptBank(RFPromptConfig(num_layers=NUM_LAYERS, **settings), encoder).eval()
    for _ in range(expert_count - 1):
        bank.add_expert(torch.randn(HIDDEN_SIZE))
    return bank


def assert_orthonormal(rows):
    assert_close(rows @ rows.mT, torch.eye(rows.shape[1]).expand(NUM_LAYERS, -1, -1), atol=1e-5, rtol=0)


def test_first_task_has_orthonormal_prompts_and_zero_retention_losses():
    bank = create_bank()
    assert_orthonormal(bank.real)
    assert_orthonormal(bank.experts[0])
    assert bank.compute_retention_losses() == {"real": 0, "orthogonality": 0}


@pytest.mark.parametrize("parent", [0, 1, 2])
def test_new_expert_is_closest_parent_plus_orthogonal_residual(parent):
    bank = create_bank(3)
    with torch.no_grad():
        for expert in bank.experts:
            expert.normal_()
    old_experts = [expert.detach().clone() for expert in bank.experts]

    assert bank.add_expert(old_experts[parent].mean(dim=(0, 1))) == parent
    residual = bank.experts[3] - old_experts[parent]
    assert bank.bases[3].equal(old_experts[parent]) and bank.parents[3] == parent and bank.anchor.equal(bank.real)
    assert_orthonormal(residual / (0.1 * old_experts[parent].norm(dim=-1, keepdim=True)))
    assert (residual @ torch.cat(old_experts, dim=1).mT).abs().max() < 1e-4


def test_residual_overlaps_old_experts_without_orthogonal_init():
    bank = create_bank(2, orthogonal_init=False)
    residual = bank.experts[1] - bank.experts[0]
    assert_orthonormal(residual / 0.1)
    assert (residual @ bank.experts[0].mT).abs().max() > 1e-2


def test_new_expert_without_inheritance_is_orthogonal_to_old_experts():
    assert_orthonormal(torch.cat(list(create_bank(3, inherit_expert=False).experts), dim=1))


def test_orthogonality_loss_covers_entire_expert_without_inheritance():
    bank = create_bank(2, inherit_expert=False, orthogonal_init=False)
    assert not bank.bases.any() and bank.parents.tolist() == [-1, -1]
    assert_close(
        bank.compute_retention_losses()["orthogonality"], (bank.experts[1] @ bank.experts[0].mT).square().mean()
    )


def test_uniform_routing_averages_experts():
    bank = create_bank(3, routing="uniform", num_real_tokens=2, num_fake_tokens=3)
    prompts = bank(F.normalize(torch.randn(4, HIDDEN_SIZE)))
    assert prompts.shape == (NUM_LAYERS, 4, 5, HIDDEN_SIZE)
    assert_close(prompts[:, 1, 2:], sum(bank.experts) / 3)
    assert_close(prompts[:, 1, :2], bank.real)


def test_each_loss_has_own_layer_count_and_weight():
    bank = create_bank(2, real_loss_layers=1, orthogonality_loss_layers=2, real_loss_weight=2.0)
    with torch.no_grad():
        bank.real.normal_()
        bank.experts[1].normal_()
    losses = bank.compute_retention_losses()
    assert_close(bank.compute_penalty(), 2 * losses["real"] + 0.1 * losses["orthogonality"])
    bank.compute_penalty().backward()
    assert bank.real.grad.flatten(1).any(dim=1).tolist() == [True, False, False]
    assert bank.experts[1].grad.flatten(1).any(dim=1).tolist() == [True, True, False]


def test_load_state_dict_invalidates_cached_basis():
    bank, other = create_bank(3), create_bank(3, orthogonal_init=False)
    with torch.inference_mode():
        bank.compute_retention_losses()
    bank.compute_penalty().backward()
    bank.load_state_dict(other.state_dict())
    assert_close(bank.compute_retention_losses(), other.compute_retention_losses())


@pytest.mark.parametrize("expert_count", [2, 12], ids=["low rank", "full rank"])
@pytest.mark.parametrize("residual", ["random", "zero", "dependent"])
def test_losses_and_gradients_stay_finite(expert_count, residual):
    bank = create_bank(expert_count)
    with torch.no_grad():
        if residual != "random":
            bank.experts[-1].copy_(
                bank.bases[-1] + (residual == "dependent") * torch.randn(NUM_LAYERS, 1, HIDDEN_SIZE)
            )
    bank.compute_penalty().backward()
    assert 0 <= bank.compute_retention_losses()["orthogonality"] <= 1 / 5
    assert bank.experts[-1].grad.abs().max() < 100


def test_orthogonality_loss_is_constant_when_old_residuals_have_full_rank():
    bank = create_bank(12)
    assert_orthonormal((bank.experts[-1] - bank.bases[-1]) / (0.1 * bank.bases[-1].norm(dim=-1, keepdim=True)))
    loss = bank.compute_retention_losses()["orthogonality"]
    loss.backward()
    assert loss.item() == pytest.approx(1 / HIDDEN_SIZE) and bank.experts[-1].grad.abs().max() < 1e-6


def test_zero_residuals_add_no_basis_direction():
    bank = create_bank(50, init_scale=0)
    with torch.no_grad():
        bank.experts[-1].add_(torch.randn(NUM_LAYERS, 5, HIDDEN_SIZE))
    directions = torch.linalg.qr((bank.experts[-1] - bank.bases[-1]).mT).Q
    assert_close(bank.compute_retention_losses()["orthogonality"], (bank.experts[0] @ directions).square().mean())


def test_routing_and_losses_ignore_autocast():
    bank, query = create_bank(3), F.normalize(torch.randn(4, HIDDEN_SIZE))
    expected = bank(query), bank.compute_retention_losses()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close((bank(query), bank.compute_retention_losses()), expected, atol=0, rtol=0)
