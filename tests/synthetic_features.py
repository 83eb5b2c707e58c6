"""Synthetic features, and their statistics."""

import torch

from rf_prompt_peft.memory import TaskStatistics


def draw_features(real, fake, seed, shift=0.5, feature_count=40):
    """Features of two layers, of which only the second separates the classes."""
    labels = torch.tensor([0] * real + [1] * fake)
    features = 50 + torch.randn(len(labels), 2, feature_count, generator=torch.Generator().manual_seed(seed))
    features[:, 1] += shift * labels[:, None]
    return features, labels


def accumulate_statistics(train, dev, name="task", batch_size=256):
    statistics = TaskStatistics([name], name)
    for (features, labels), is_dev in ((train, False), (dev, True)):
        for indices in torch.arange(len(labels)).split(batch_size):
            statistics.partial_fit(features[indices], labels[indices], torch.ones(len(indices)), is_dev=is_dev)
    statistics.compress()
    statistics.dev_recording_counts.update(dev[1].tolist())
    return statistics
