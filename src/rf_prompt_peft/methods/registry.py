"""Resolution of a method's name: a built-in method, or a custom one as `file.py:ClassName`."""

from rf_prompt_peft.adapter.config import PromptSettings, RFPromptConfig
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.methods.base import Method
from rf_prompt_peft.methods.baselines import EWC, OWM, RAWM, RWM, KAPrompt, LwF, OisoPrompt, RegO, SMoPE
from rf_prompt_peft.methods.memory import MemoryOnly, RFPromptMemory
from rf_prompt_peft.methods.rf_prompt import RFPrompt
from rf_prompt_peft.methods.sequential import Joint, LoRA, Sequential, SequentialPrompt, SinglePrompt
from rf_prompt_peft.utils.user_code import CodeReference

# The order matters: an adapter without a recorded method is trained with the first one that matches its config.
METHODS: dict[str, type[Method]] = {
    "rf_prompt": RFPrompt,
    "sequential": Sequential,
    "memory": MemoryOnly,
    "rf_prompt_memory": RFPromptMemory,
    "sequential_prompt": SequentialPrompt,
    "joint": Joint,
    "ewc": EWC,
    "lwf": LwF,
    "owm": OWM,
    "rawm": RAWM,
    "rwm": RWM,
    "rego": RegO,
    "oiso_prompt": OisoPrompt,
    "single_prompt": SinglePrompt,
    "ka_prompt": KAPrompt,
    "smope": SMoPE,
    "lora": LoRA,
}


def create_method(name: str) -> Method:
    """Instantiate a method.

    Args:
        name: A key of `METHODS`, or `file.py:ClassName`. The file is executed, so `name` must come from the user and
            never from a saved detector.

    Returns:
        A new instance, with no state.

    Raises:
        InvalidArgumentError: The name, the file or the class does not exist.
    """
    if name in METHODS:
        return METHODS[name]()
    reference = CodeReference.parse(name, "method", METHODS)
    method_class = reference.load()
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise InvalidArgumentError(
            f"{reference.path} has no class {reference.name} that subclasses rf_prompt_peft.methods.Method."
            " Check the class name."
        )
    return method_class()


def create_adapter_config(method: Method, settings: PromptSettings) -> RFPromptConfig:
    """Return `method.adapter_config(settings)`, or raise `InvalidArgumentError` if it cannot be trained."""
    config = method.adapter_config(settings)
    if not isinstance(config, RFPromptConfig):
        raise InvalidArgumentError(
            f"{type(method).__name__}.adapter_config returned {type(config).__name__}, but only RFPromptConfig is "
            "supported. Modify the result of super().adapter_config(settings). For LoRA, subclass "
            "rf_prompt_peft.methods.LoRA."
        )
    if config.head == "own":
        raise InvalidArgumentError(
            f"{type(method).__name__}.adapter_config returned head='own', but a run loads the backbone without its "
            "task head. Keep the default head."
        )
    return config


def get_method_settings(name: str) -> dict[str, str]:
    """Return the settings that identify a method in a run. A custom method's file may move, but not change.

    Args:
        name: A key of `METHODS`, or `file.py:ClassName`.

    Returns:
        `method`, without the file's directory, and for a custom method the file's `method_digest`.

    Raises:
        InvalidArgumentError: The name or the file does not exist.
    """
    if name in METHODS:
        return {"method": name}
    reference = CodeReference.parse(name, "method", METHODS)
    return {"method": str(reference), "method_digest": reference.compute_digest()}
