from types import SimpleNamespace

import pytest
import torch

from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.utils.hardware import choose_precision, needs_activation_checkpointing, set_thread_count

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("features", "expected"),
    [({"avx512_bf16": True}, torch.bfloat16), ({"amx_bf16": True}, torch.bfloat16), ({"avx2": True}, torch.float32)],
)
def test_bfloat16_is_chosen_only_where_native(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert (choose_precision("auto", CPU), choose_precision("float32", CPU)) == (expected, torch.float32)


@pytest.mark.parametrize(
    ("environment", "requested", "expected"),
    [
        ({}, None, []),
        ({"ACCELERATE_MIXED_PRECISION": "no"}, None, [8]),
        ({"LOCAL_WORLD_SIZE": "2"}, None, [4]),
        ({"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "3"}, None, []),
        ({"LOCAL_WORLD_SIZE": "2"}, 1, [1]),
    ],
)
def test_launcher_thread_limit_is_replaced(monkeypatch, environment, requested, expected):
    thread_counts = []
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"num_physical_cores": 8})
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr("os.environ", {"OMP_NUM_THREADS": "1"} | environment)
    set_thread_count(requested)
    assert thread_counts == expected


@pytest.mark.parametrize(
    ("millions", "device", "expected"),
    [(316, "cpu", False), (580, "cpu", True), (580, "cuda", False), (963, "cuda", True)],
)
def test_checkpointing_is_enabled_when_memory_is_insufficient(monkeypatch, millions, device, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=24e9))
    assert needs_activation_checkpointing(millions * 10**6, 32, torch.device(device)) == expected


@pytest.mark.parametrize(("device", "features"), [("cuda", {"avx2": True}), ("cpu", {"neon": True})])
def test_int8_is_rejected_on_unsupported_device(monkeypatch, device, features):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    with pytest.raises(InvalidArgumentError, match="requires an x86 CPU with AVX2"):
        choose_precision("int8", torch.device(device))
