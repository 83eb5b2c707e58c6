"""The memory's stored state: a JSON header, and each task's sufficient statistics."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Self

import torch
import xxhash
from torch import Tensor

from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.memory.moments import Moments
from rf_prompt_peft.memory.task_statistics import MOMENT_FIELDS, TaskStatistics

FORMAT_VERSION = 2
_HEADER_KEY = "header"


@dataclass(frozen=True)
class FeatureSpec:
    """The features that statistics were computed from. The fingerprint identifies the backbone, not its name."""

    backbone: str | None = field(compare=False)
    revision: str | None = field(compare=False)
    backbone_fingerprint: str | None
    first_layer: int
    last_layer: int
    feature_count: int
    pooling: str

    def describe_differences(self, other: Self) -> str:
        pairs = {name: (value, getattr(other, name)) for name, value in asdict(self).items()}
        if self.last_layer != other.last_layer:
            # The fingerprint covers the layers in use.
            del pairs["backbone_fingerprint"]
        return "; ".join(f"{name} is {own} and {theirs}" for name, (own, theirs) in pairs.items() if own != theirs)


@dataclass(frozen=True)
class MemoryState:
    spec: FeatureSpec
    tasks: list[TaskStatistics]

    def to_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        entries = []
        for index, task in enumerate(self.tasks):
            keys = {part: sorted(getattr(task, part)) for part in MOMENT_FIELDS}
            counts = [task.dev_recording_counts[label] for label in (REAL, FAKE)]
            entry = {"names": task.names, "digest": task.digest, "dev_recording_counts": counts, **keys}
            entries.append(entry | {"max_false_alarm_rate": task.max_false_alarm_rate})
            for part in MOMENT_FIELDS:
                for key_index, key in enumerate(keys[part]):
                    moments = vars(getattr(task, part)[key])
                    tensors |= {f"{index}.{part}.{key_index}.{name}": tensor for name, tensor in moments.items()}
        header = json.dumps({"features": asdict(self.spec), "tasks": entries}).encode()
        return {_HEADER_KEY: torch.frombuffer(bytearray(header), dtype=torch.uint8), **tensors}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], spec: FeatureSpec, task_names: Sequence[str]) -> Self:
        """Read either format. `spec` and `task_names` describe a state of format 1, which has no header."""
        if _HEADER_KEY not in tensors:
            return cls(spec, [_migrate_format_1(tensors, task_names)] if tensors else [])

        def read_moments(prefix: str) -> Moments:
            return Moments(*(tensors[f"{prefix}.{member.name}"] for member in fields(Moments)))

        header, tasks = json.loads(tensors[_HEADER_KEY].numpy().tobytes()), []
        for index, entry in enumerate(header["tasks"]):
            task = TaskStatistics(entry["names"], entry["digest"])
            task.max_false_alarm_rate = entry.get("max_false_alarm_rate")
            task.dev_recording_counts.update(dict(enumerate(entry["dev_recording_counts"])))
            for part in MOMENT_FIELDS:
                setattr(task, part, {key: read_moments(f"{index}.{part}.{i}") for i, key in enumerate(entry[part])})
            tasks.append(task)
        return cls(FeatureSpec(**header["features"]), tasks)


def _migrate_format_1(sums: Mapping[str, Tensor], task_names: Sequence[str]) -> TaskStatistics:
    """Convert the sums over all tasks to one block of full rank. They do not separate the classes' scatter."""
    counts, dev_counts = sums["counts"], sums["dev_counts"]
    means, dev_means = sums["totals"] / counts[:, None, None], sums["dev_totals"] / dev_counts[:, None, None]
    feature_count = means.shape[2]
    upper_mask = torch.ones(feature_count, feature_count, dtype=torch.bool).triu()
    rank, rows = min(int(counts.sum()), feature_count), []
    for products, layer_means in zip(sums["products"], means.unbind(dim=1), strict=True):
        upper = torch.zeros(upper_mask.shape, dtype=torch.float64).masked_scatter_(upper_mask, products)
        eigenvalues, eigenvectors = torch.linalg.eigh(upper - (layer_means.T * counts) @ layer_means, UPLO="U")
        rows.append((eigenvectors[:, -rank:] * eigenvalues[-rank:].clamp(min=0).sqrt()).T.float())
    sketch = sums["dev_sketch"].double() - torch.tensordot(sums["dev_mixing"], dev_means, dims=1)
    dev_rows = sketch.transpose(0, 1) / len(sketch) ** 0.5

    # The real class gets all training directions. Both get the dev ones, so that their variances are equal.
    train_rows, dev_fractions = torch.stack(rows), dev_counts / dev_counts.sum()
    train = {
        REAL: Moments.from_rows(counts[REAL].clone(), means[REAL], train_rows),
        FAKE: Moments.from_rows(counts[FAKE].clone(), means[FAKE], train_rows[:, :0]),
    }
    dev = {
        label: Moments.from_rows(dev_counts[label].clone(), dev_means[label], dev_rows * dev_fractions[label].sqrt())
        for label in (REAL, FAKE)
    }
    return TaskStatistics(
        list(task_names),
        xxhash.xxh3_64_hexdigest(sums["totals"].numpy().tobytes()),
        train,
        dev,
        dev_recording_counts=Counter(dict(enumerate(dev_counts.long().tolist()))),
    )
