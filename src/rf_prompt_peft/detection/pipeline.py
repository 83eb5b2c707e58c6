from typing import Any

from transformers import AudioClassificationPipeline

from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.adapter.scoring import CalibratedScorer
from rf_prompt_peft.detection.detector import Detector
from rf_prompt_peft.detection.result import Result


class DetectionPipeline(AudioClassificationPipeline):
    """A `Detector` behind transformers' interface: it returns each recording's labels, the verdict first.

    As everywhere in transformers, a label's `score` is its probability.
    """

    _load_feature_extractor = False

    def __init__(
        self, model: AdaptedModel, *, threshold: float | None = None, device: Any = None, **options: Any
    ) -> None:
        threshold = model.layer.config.threshold if threshold is None else threshold
        self.detector = Detector(CalibratedScorer(model).eval(), threshold)
        super().__init__(model, device=model.layer.device if device is None else device, **options)

    def check_model_type(self, supported_models: Any) -> None:
        """Skip the check: the adapter supplies the head, so the backbone is in no list of classifiers."""

    def _sanitize_parameters(self, top_k: int | None = None, **options: Any) -> tuple[dict, dict, dict]:  # type: ignore[override]
        scoring = {name: options[name] for name in ("sampling_rate", "first_window") if name in options}
        return {}, scoring, {} if top_k is None else {"top_k": top_k}

    def get_iterator(self, inputs: Any, num_workers: int, batch_size: int, _: Any, scoring: Any, post: Any) -> Any:  # type: ignore[override]
        return (self.postprocess(result, **post) for result in self.detector.stream(inputs, **scoring))

    def run_single(self, inputs: Any, _: Any, scoring: Any, post: Any) -> Any:  # type: ignore[override]
        results = self.detector.score(inputs, **scoring)
        labels = [self.postprocess(result, **post) for result in results]
        return labels[0] if len(labels) == 1 else labels

    def postprocess(self, result: Result, top_k: int = 2) -> list[dict[str, Any]]:  # type: ignore[override]
        if result.score is None:
            return [{"label": result.verdict, "score": None, "reason": result.reason}]
        fake = result.fake_probability or 0.0
        labels = [{"label": "fake", "score": fake}, {"label": "real", "score": 1 - fake}]
        return sorted(labels, key=lambda label: label["label"] != result.verdict)[:top_k]
