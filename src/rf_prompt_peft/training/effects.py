"""A detector's error rates before and after `teach`, in percent, with 95% intervals over recordings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest
from tabulate import tabulate

from rf_prompt_peft.data import Clip
from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.features.examples import average_by_recording
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.metrics import eer_interval, equal_error_rate
from rf_prompt_peft.training.learner import Learner
from rf_prompt_peft.utils.text import escape_control_characters

# A generator that the detector does not know gives an EER near 0.5, and swapped labels one near 1.
_CONTRADICTION_EER = 0.75
_METRIC_TITLES = {"eer": "EER", "false_alarms": "real called fake", "misses": "fake called real"}


def check_label_consistency(learner: Learner, clips: Sequence[Clip]) -> None:
    """Raise `DatasetError` if the detector ranks the fake windows clearly above the real ones."""
    labels = np.array([clip.label for clip in clips])
    if len(set(labels)) == 2:
        scores = learner.score_clips(clips)
        # Negated, because tied scores give a high EER in both directions.
        eer, (_, negated_limit) = 1 - equal_error_rate(-scores, labels), eer_interval(-scores, labels)
        if eer >= _CONTRADICTION_EER and negated_limit < 0.5:
            raise DatasetError(
                f"The labels contradict the detector: its EER on this audio is {eer:.0%}, and chance is 50%. Nothing "
                "was learned. Check whether `real` and `fake` are swapped. If not, set `allow_contradiction`."
            )


def measure_errors(learner: Learner, clips: Sequence[Clip]) -> dict[str, Any]:
    """Return the recording count, and the rate and interval of each metric that the clips' classes allow."""
    scores, labels = average_by_recording(clips, learner.score_clips(clips))
    errors: dict[str, Any] = {"clips": len(labels)}
    if len(set(labels)) == 2:
        errors["eer"] = 100 * equal_error_rate(scores, labels), [100 * end for end in eer_interval(scores, labels)]
    is_wrong = (scores > learner.model.layer.config.threshold) != (labels == REAL)
    for metric, label in (("false_alarms", REAL), ("misses", FAKE)):
        if count := int(np.sum(labels == label)):
            test = binomtest(int(is_wrong[labels == label].sum()), count)
            errors[metric] = 100 * float(test.statistic), [100 * float(end) for end in test.proportion_ci()]
    return errors


def describe_effect(before: dict[str, Any] | None, after: dict[str, Any]) -> dict[str, Any]:
    """Return a row of `results.json`, with the EER's values at its top level and other metrics' under their names."""

    def compare_metric(metric: str) -> dict[str, Any]:
        (old, old_interval), (new, new_interval) = ((side or {}).get(metric, (None, None)) for side in (before, after))
        return {"before": old, "after": new, "before_interval": old_interval, "after_interval": new_interval}

    rates = {metric: compare_metric(metric) for metric in ("false_alarms", "misses")}
    return {"clips": after["clips"]} | compare_metric("eer") | rates


def format_learn_results(results: dict[str, Any]) -> str:
    """Return how much audio `teach` used, and its error rates before and after."""

    def format_rate(values: dict[str, Any], stage: str) -> str:
        interval = values[f"{stage}_interval"]
        return f"{values[stage]:.1f} ({interval[0]:.1f} to {interval[1]:.1f})" if interval else "-"

    lines = [
        f"{name}: {used['speech_seconds']:,.0f} s of speech in {used['seconds']:,.0f} s of audio, as "
        f"{used['windows']:,} windows of {used['recordings']:,} recordings; {used['dev_recordings']:,} held out"
        for name, used in results["audio"].items()
    ]
    rows = []
    for row in results["eers"]:
        subject = escape_control_characters(f"{row['task']} ({row['clips']:,} {row['split']} recordings)")
        for metric, title in _METRIC_TITLES.items():
            if (values := row.get(metric, row))["after"] is not None:
                rows.append((subject, title, format_rate(values, "before"), format_rate(values, "after")))
                subject = ""
    table = tabulate(rows, ("% (95% interval)", "", "before", "after"), "plain", disable_numparse=True)
    return "\n".join([*lines, "", table])
