"""The input of a continual run: tasks of labeled clips."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Clip:
    """A labeled audio file.

    Args:
        utt_id: The utterance id, which is unique within `dataset`.
        path: The audio file.
        label: 0 for real speech, 1 for a fake.
        dataset: The source dataset, or empty if unknown.
        generator: The system that generated a fake, or empty if the clip is real or the system unknown.
    """

    utt_id: str
    path: str
    label: int
    dataset: str = ""
    generator: str = ""


@dataclass(frozen=True)
class Task:
    """One step of a continual run.

    Args:
        name: The task's name in results and reports.
        train: The clips to train on.
        dev: The clips for model selection and calibration.
        eval: The clips on which results are reported.
    """

    name: str
    train: list[Clip]
    dev: list[Clip]
    eval: list[Clip]
