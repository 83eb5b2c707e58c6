"""The detector that `teach` starts from: a saved one, or the settings of a new one."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace

from rf_prompt_peft.adapter.config import PromptSettings, RFPromptConfig
from rf_prompt_peft.checkpoint import DetectorCheckpoint, History
from rf_prompt_peft.errors import InvalidArgumentError, OutputError
from rf_prompt_peft.methods import METHODS, create_method, get_method_settings
from rf_prompt_peft.methods.registry import create_adapter_config
from rf_prompt_peft.runs import RunDirectory
from rf_prompt_peft.training.arguments import DEFAULT_BACKBONE, DEFAULT_METHOD, RunArguments, TeachArguments
from rf_prompt_peft.utils.text import escape_control_characters


@dataclass(frozen=True)
class BaseDetector:
    """A new detector has no checkpoint, and a saved one names its own backbone."""

    checkpoint: DetectorCheckpoint | None
    history: History
    run: RunArguments
    prompts: PromptSettings


def resolve_base_detector(
    request: TeachArguments, prompts: PromptSettings, explicit_names: Collection[str], directory: RunDirectory
) -> BaseDetector:
    if request.detector is None:
        return _describe_new_detector(request, prompts)
    return _describe_saved_detector(request, prompts, explicit_names, directory)


def _describe_new_detector(request: TeachArguments, prompts: PromptSettings) -> BaseDetector:
    if request.revision:
        raise InvalidArgumentError("`revision` is given without a detector. Pass the detector's Hub id.")
    prompts.validate()
    method, backbone = request.method or DEFAULT_METHOD, request.model_name_or_path or DEFAULT_BACKBONE
    create_adapter_config(create_method(method), prompts)
    history = History(get_method_settings(method)["method"])
    return BaseDetector(None, history, RunArguments(model_name_or_path=backbone, method=method), prompts)


def _describe_saved_detector(
    request: TeachArguments, prompts: PromptSettings, explicit_names: Collection[str], directory: RunDirectory
) -> BaseDetector:
    detector = str(request.detector)
    checkpoint = DetectorCheckpoint.resolve(detector, request.revision, for_training=True)
    if directory.path.resolve().is_relative_to(checkpoint.directory.resolve()):
        raise OutputError(f"Writing to {directory.path} would modify {detector}. Choose another `output_dir`.")
    config = checkpoint.read_config()
    history = checkpoint.read_history(config.num_experts)
    if request.name in (names := [task.name for task in history.tasks]):
        if checkpoint.repo_id and not request.revision and directory.read_results():
            # This command has run before, and pushed its task on top of the revision that it started from.
            return _describe_saved_detector(
                replace(request, revision=f"task-{names.index(request.name)}"), prompts, explicit_names, directory
            )
        raise InvalidArgumentError(f"{detector} has learned a task named '{request.name}'. Choose another `name`.")

    saved = PromptSettings(**{field.name: getattr(config, field.name) for field in fields(PromptSettings)})
    method = _resolve_method(request, history.method, config, saved)
    for name, value in asdict(prompts).items():
        if value != getattr(saved, name) and (name in explicit_names or value != getattr(PromptSettings, name)):
            raise InvalidArgumentError(f"{detector} has {name} {getattr(saved, name)}, not {value}. Omit `{name}`.")
    run = RunArguments(model_name_or_path=request.model_name_or_path or "", method=method)
    return BaseDetector(checkpoint, History(get_method_settings(method)["method"], history.tasks), run, saved)


def _resolve_method(
    request: TeachArguments, recorded: str | None, config: RFPromptConfig, saved: PromptSettings
) -> str:
    """Return the recorded or requested method or, without either, the first one whose adapter matches `config`."""

    def get_architecture(config: RFPromptConfig) -> tuple[str, bool, bool]:
        return config.prompts, config.head == "none", config.memory

    # A detector is untrusted input, so its history must never select a file to execute.
    if recorded is not None and recorded not in METHODS:
        if request.method is None or get_method_settings(request.method)["method"] != recorded:
            raise InvalidArgumentError(
                f"{request.detector} was trained with '{escape_control_characters(recorded)}', which is not one of "
                "this release's methods. If you have that file, pass its path and class as `method`."
            )
        recorded = request.method
    known_method, architecture = recorded or request.method, get_architecture(config)
    for name in [known_method] if known_method else METHODS:
        is_requested = request.method in (None, name)
        if is_requested and get_architecture(create_adapter_config(create_method(name), saved)) == architecture:
            return name
    raise InvalidArgumentError(f"{request.detector} was not trained with '{request.method}'. Omit `method`.")
