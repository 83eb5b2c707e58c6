"""A detector's model card."""

from huggingface_hub import ModelCardData
from tabulate import tabulate

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.checkpoint.history import History
from rf_prompt_peft.hub.license import LicenseMetadata, includes_pretrained
from rf_prompt_peft.utils.text import escape_markdown

_CARD_TEMPLATE = """\
---
{metadata}
---

# {title}

An audio deepfake detector made with `rf-prompt-peft`: a PEFT adapter on {layers} layers of {backbone},
trained with the method {method}. The revision `task-N` is the detector as it was after task N.

## Use

```python
from rf_prompt_peft import Detector

detector = Detector.from_pretrained({arguments})
for result in detector.score(["recording.wav"]):
    print(result.path, result.verdict, result.fake_probability, result.score)
```

The score is a log-odds, and **higher means real**. {calibration}
To load it with peft's own classes, `import rf_prompt_peft` first.

## Tasks

{tasks}
{state}
## EER matrix

The equal error rate, in percent, on each task's eval clips after each task. A dash was not measured.

{matrix}

## Limits

- A verdict is evidence, not proof. Do not accuse anyone on the strength of it alone.
- Expect more errors than above on generators, languages, microphones and codecs that the tasks did not have.
- Learning a task can raise the EER on earlier ones. The matrix shows by how much.
- The probability assumes that real and fake recordings are equally common. For your own audio, set a false-alarm rate.
- It classifies only speech. Singing and speech-like sounds get verdicts that mean nothing.
{credit}
## Citation

```bibtex
@article{{xie_rf_prompt,
  title = {{Learning as Deepfakes Evolve: {{RF-Prompt}} for Continual Audio Deepfake Detection}},
  author = {{Xie, Yuankun and Guo, Xiaoxuan and Wang, Xiaopeng and Qin, Siqing and Li, Shaole and Lee, Kong Aik}},
  journal = {{arXiv preprint arXiv:2609.37586}},
}}
```
"""
_STATE_NOTE = "\nIts method needs `method.safetensors` to learn another task. Public copies usually lack that file.\n"
_PRETRAINED_CREDIT = """
## License

This detector is derived from `pretrained`, the detector that the authors of `rf-prompt-peft` distribute in that
package under [CC BY-SA 4.0](https://creativecommons.org/licenses/by-sa/4.0/), and it is under the same license. Any
other tasks above are modifications of it. The package credits the original's training data.
"""


def render_model_card(
    repo_id: str, config: RFPromptConfig, history: History, license_metadata: LicenseMetadata, has_state: bool = False
) -> str:
    backbone, tasks = config.base_model_name_or_path, dict(enumerate(history.tasks, 1))
    metadata = ModelCardData(
        base_model=backbone,
        library_name="peft",
        pipeline_tag="audio-classification",
        tags=["rf-prompt", "audio-deepfake-detection", "continual-learning"],
        **license_metadata,
    )
    arguments = f'"{repo_id}", revision="task-{len(tasks)}"' + ("" if backbone else ', backbone="path/to/backbone"')
    is_calibrated = (config.score_scale, config.score_offset) != (1, 0)
    task_rows = [[number, escape_markdown(task.name), task.parent, task.dev_eer] for number, task in tasks.items()]
    eer_rows = [[number, *task.eers, *[None] * (len(tasks) - len(task.eers))] for number, task in tasks.items()]
    return _CARD_TEMPLATE.format(
        metadata=metadata.to_yaml(),
        title=escape_markdown(repo_id),
        layers=config.num_layers,
        backbone=escape_markdown(backbone or "a backbone that is not on the Hub"),
        method=escape_markdown(history.method or "of the paper"),
        arguments=arguments,
        calibration="It is calibrated on dev clips." if is_calibrated else "It has not been calibrated.",
        state=_STATE_NOTE * has_state,
        credit=_PRETRAINED_CREDIT * includes_pretrained(history),
        tasks=_render_table(task_rows, ["task", "name", "parent expert", "dev EER %"]),
        matrix=_render_table(eer_rows, ["after task", *(f"on {number}" for number in tasks)]),
    )


def _render_table(rows: list[list], headers: list[str]) -> str:
    # tabulate's number parsing would also reformat a task name such as "1.5".
    cells = [[f"{value:.2f}" if isinstance(value, float) else value for value in row] for row in rows]
    return tabulate(cells, headers, tablefmt="github", missingval="-", disable_numparse=True)
