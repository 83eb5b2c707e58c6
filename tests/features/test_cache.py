import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import get_peft_model
from safetensors.torch import save
from torch.testing import assert_close

from rf_prompt_cli import main
from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.data import Clip
from rf_prompt_peft.features import cache as cache_module
from rf_prompt_peft.features.cache import FeatureCache
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.features.store import FeatureStore


@pytest.fixture
def clips(tmp_path):
    clips = [Clip(str(i), str(tmp_path / f"{i}.wav"), i % 2) for i in range(5)]
    for seed, clip in enumerate(clips):
        tiny.write_clip(clip.path, clip.label, seed)
    return clips


@pytest.fixture
def cache_directory(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def encode_clips(clips, cache_directory):
    """A function that returns the clips' features from a new store, and the index of cache misses."""

    def encode_with_new_store(base=None, precision="float32", **settings):
        model = get_peft_model(base or tiny.create_backbone(), RFPromptConfig(**settings))
        store = FeatureStore(
            model, compute_audio_digests(clip.path for clip in clips), FeatureCache(cache_directory), precision
        )
        store.reserve_cache_entries(clips)
        batch_sizes = []
        model.backbone.feature_projection.register_forward_hook(lambda _, args, __: batch_sizes.append(len(args[0])))
        return next(store.batches(clips)), sum(batch_sizes)

    return encode_with_new_store


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_clip_is_computed_once(encode_clips, precision):
    (first, computed), (second, recomputed) = encode_clips(precision=precision), encode_clips(precision=precision)
    assert (computed, recomputed) == (5, 0)
    assert_close(first, second, atol=0, rtol=0)
    assert first["frozen_states"].dtype == getattr(torch, precision)


def test_prompt_settings_and_layer_counts_share_entries(encode_clips):
    encode_clips()
    assert encode_clips(num_layers=1, num_fake_tokens=2)[1] == 0


def create_perturbed_backbone(name):
    base = tiny.create_backbone()
    base.get_parameter(name).data[-1] *= 1.001
    return base


def test_key_covers_precision_weights_config_and_audio(encode_clips, clips):
    encode_clips()
    assert encode_clips(precision="bfloat16")[1] == 5
    assert encode_clips(create_perturbed_backbone("feature_extractor.conv_layers.0.conv.weight"))[1] == 5
    assert (
        encode_clips(create_perturbed_backbone("encoder.pos_conv_embed.conv.parametrizations.weight.original1"))[1]
        == 5
    )
    assert encode_clips(tiny.create_backbone(feat_extract_activation="relu"))[1] == 5
    assert encode_clips(prompts="none")[1] == 5
    assert encode_clips(prompts="none", num_layers=2)[1] == 5
    assert encode_clips(prompts="none", final_layer_norm=False)[1] == 5
    assert encode_clips(create_perturbed_backbone("encoder.layers.2.attention.k_proj.weight"), prompts="none")[1] == 5
    tiny.write_clip(clips[2].path, 0, seed=99)
    assert encode_clips()[1] == 1


def test_all_layers_are_cached_without_prompts(encode_clips):
    features, _ = encode_clips(prompts="none")
    model = get_peft_model(tiny.create_backbone(), RFPromptConfig(prompts="none")).eval()
    assert_close(model(**features).logits, model.layer.head(features["frozen_states"]))


def test_corrupt_entries_are_recomputed_in_batch_order(encode_clips, cache_directory):
    expected, _ = encode_clips()
    truncated, _, removed, *_ = sorted(cache_directory.iterdir())
    truncated.write_bytes(truncated.read_bytes()[:-10])
    removed.unlink()
    features, computed = encode_clips()
    assert_close(features, expected)
    assert (computed, encode_clips()[1]) == (2, 0)


def test_every_corruption_is_a_cache_miss(cache_directory):
    cache, entry = FeatureCache(cache_directory), {"states": torch.randn(2, 3).bfloat16(), "query": torch.randn(3)}
    cache.reserve_entries("ab", entry_bytes=1000)
    cache.write("a", entry)
    (path,) = cache_directory.iterdir()
    content = path.read_bytes()
    assert_close(cache.read("a"), entry, atol=0, rtol=0)

    flipped = [content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :] for index in range(len(content))]
    reshaped, retyped = content.replace(b"[2,3]", b"[3,2]"), content.replace(b'"F32"', b'"I32"')
    for corrupt in (*flipped, reshaped, retyped, save(entry), bytes(len(content)), b""):
        path.write_bytes(corrupt)
        assert cache.read("a") is None
    path.with_stem("b").write_bytes(content)
    assert cache.read("b") is None


def test_temporary_files_of_killed_process_are_removed(encode_clips, cache_directory, monkeypatch):
    with monkeypatch.context() as patch:
        for step in ("replace", "unlink"):
            patch.setattr(Path, step, lambda *_, **__: None)
        encode_clips()
    assert FeatureCache(cache_directory).get_usage()[0] == 5
    assert (encode_clips()[1], len(list(cache_directory.iterdir())), encode_clips()[1]) == (5, 5, 0)


@pytest.mark.parametrize("fault", ["nearly full", "full", "not a directory"])
def test_write_failure_is_a_cache_miss(encode_clips, cache_directory, monkeypatch, fault):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    if fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    elif fault == "full":
        monkeypatch.setattr(cache_module, "save", raise_disk_full)
    else:
        cache_directory.touch()
    assert (encode_clips()[1], encode_clips()[1], FeatureCache(cache_directory).get_usage()) == (5, 5, (0, 0))


def test_size_limit_keeps_first_keys_and_evicts_least_recently_used(cache_directory):
    cache, entry = FeatureCache(cache_directory, max_gb=3.5e-6), {"x": torch.zeros(230)}

    def fill_cache(keys):
        cache.reserve_entries(keys, entry_bytes=1000)
        for key in keys:
            cache.write(key, entry)
        return sorted(path.stem for path in cache_directory.iterdir())

    assert fill_cache("abcde") == ["a", "b", "c"]
    os.utime(next(cache_directory.glob("b.*")), (0, 0))
    assert fill_cache("f") == ["a", "c", "f"]


def test_cache_command_clears_only_cache_entries(encode_clips, cache_directory, capsys):
    encode_clips()
    (cache_directory / "notes.txt").touch()
    assert main(["cache", "--cache_dir", str(cache_directory)]) == 0
    assert f"{cache_directory}: 5 entries" in capsys.readouterr().out
    assert main(["cache", "--cache_dir", str(cache_directory), "--clear"]) == 0
    assert [path.name for path in cache_directory.iterdir()] == ["notes.txt"]


def test_concurrent_runs_never_read_partial_entries(cache_directory):
    entries = {str(index): {"x": torch.full((50_000,), float(index))} for index in range(8)}

    def count_hits(keys):
        cache, hits = FeatureCache(cache_directory, max_gb=5 * 200_512 / 1e9), 0
        for _ in range(30):
            # Each thread's reservation evicts the other thread's entries.
            cache.reserve_entries(keys, 200_512)
            for key in keys:
                cache.write(key, entries[key])
                if (tensors := cache.read(key)) is not None:
                    assert tensors["x"].equal(entries[key]["x"])
                    hits += 1
        return hits

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(count_hits, [list("01234"), list("34567")]))
