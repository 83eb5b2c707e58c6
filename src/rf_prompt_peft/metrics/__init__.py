"""Error rates and detection costs of scored clips. A higher score means real; labels are 0 (real) and 1 (fake)."""

from rf_prompt_peft.metrics.bootstrap import eer_interval
from rf_prompt_peft.metrics.continual import average_eer, average_forgetting
from rf_prompt_peft.metrics.detection import act_dcf, cllr, equal_error_rate, find_equal_error_point, min_dcf
from rf_prompt_peft.metrics.evaluation import evaluate_scores
from rf_prompt_peft.metrics.export import export_scores
from rf_prompt_peft.metrics.runs import SCORES_NAME, compute_eval_metrics, write_scores

__all__ = [
    "SCORES_NAME",
    "act_dcf",
    "average_eer",
    "average_forgetting",
    "cllr",
    "compute_eval_metrics",
    "eer_interval",
    "equal_error_rate",
    "evaluate_scores",
    "export_scores",
    "find_equal_error_point",
    "min_dcf",
    "write_scores",
]
