"""The EER as a metric of the `evaluate` library. That import is slow, so no other module imports this one."""

import datasets
import evaluate

from rf_prompt_peft.metrics.detection import equal_error_rate


class EER(evaluate.Metric):
    """The equal error rate, as an `evaluate.Metric`.

    `compute(predictions=scores, references=labels)` returns `{"eer": fraction}`. Its arguments and errors are those of
    `equal_error_rate`.
    """

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="The equal error rate of a deepfake detector, as the ASVspoof tools compute it.",
            citation="",
            inputs_description=(
                "predictions: scores, higher for real speech. references: 0 for real, 1 for fake. "
                "Returns {'eer': a fraction}."
            ),
            features=datasets.Features(predictions=datasets.Value("float64"), references=datasets.Value("int64")),
        )

    def _compute(self, predictions: list[float], references: list[int]) -> dict[str, float]:
        return {"eer": equal_error_rate(predictions, references)}
