"""The GPU's feature cache, given a capacity on the CPU."""

import pytest
import tiny
from peft import get_peft_model
from run_files import read_files
from torch.testing import assert_close

from rf_prompt_cli import main
from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.features.cache import FeatureCache
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.features.store import FeatureStore
from rf_prompt_peft.training import TaskTrainer


@pytest.fixture
def clips(tiny_dataset):
    return load_tasks(str(tiny_dataset))[0].train


@pytest.fixture
def store(clips, tmp_path):
    model = get_peft_model(tiny.create_backbone(), RFPromptConfig())
    return FeatureStore(model, compute_audio_digests(clip.path for clip in clips), FeatureCache(tmp_path), "float32")


def test_batch_combines_device_disk_and_encoded_features_in_order(store, clips):
    expected = next(store.batches(clips))
    store.device_cache.max_bytes = 2 * store.entry_bytes
    store.reserve_cache_entries(clips[::-2])
    next(store.batches(clips))
    sources = [(item.keys() - {"label", "weight"}).pop() for item in store.create_dataset(clips)]
    assert sources == ["uncached", "cached"] * 2 + ["uncached", "resident"] * 2
    assert_close(next(store.batches(clips)), expected, atol=0, rtol=0)


def test_reservation_evicts_other_entries_and_bounds_loading(store, clips):
    store.device_cache.max_bytes = 4 * store.entry_bytes
    store.reserve_cache_entries(clips)
    assert not store.load_onto_device(clips) and store.load_onto_device(clips[:4])
    store.reserve_cache_entries(clips[3:])
    assert store.device_cache.resident_keys == {store.keys.get_key(clips[3])}


@pytest.mark.usefixtures("no_report")
def test_resident_features_give_same_run_without_workers(tiny_dataset, low_frame_rate_backbone, tmp_path, monkeypatch):
    def train(name, *options):
        assert main(tiny.build_train_command(tiny_dataset, low_frame_rate_backbone, tmp_path / name, *options)) == 0
        return read_files(tmp_path / name / "adapter")

    def record_worker_count(trainer, *args):
        worker_counts.add(trainer.get_train_dataloader().num_workers)
        return 0

    expected, worker_counts = train("disk"), set()
    monkeypatch.setattr("rf_prompt_peft.features.store.measure_cache_capacity", lambda _: 10**9)
    monkeypatch.setattr(TaskTrainer, "floating_point_ops", record_worker_count)
    assert train("device", "--dataloader_num_workers", 1, "--dataloader_prefetch_factor", 3) == expected
    assert worker_counts == {0}
