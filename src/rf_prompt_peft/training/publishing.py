"""The implementation of `push_to_hub`. A failed push loses no training."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rf_prompt_peft.errors import HubError, RFPromptError
from rf_prompt_peft.hub import Destination, push_detectors
from rf_prompt_peft.training.arguments import ContinualArguments

logger = logging.getLogger(__name__)


class Publisher:
    """Pushes from the main rank if `push_to_hub` is set. The repository is private unless `hub_private_repo=False`."""

    def __init__(self, args: ContinualArguments) -> None:
        # Setters such as `set_push_to_hub` change the arguments after their validation.
        args.validate()
        self.args, self.output_dir, self.pushed_count = args, Path(str(args.output_dir)), 0
        self.destination = None
        if args.push_to_hub:
            repo_id = args.hub_model_id or self.output_dir.resolve().name
            self.destination = Destination(
                repo_id, public=args.hub_private_repo is False, token=args.hub_token, license=args.hub_license
            )

    def push_adapters(self, adapters: Sequence[Path], is_final: bool = True) -> None:
        """Push the new ones among the finished tasks' `adapters`. Unless `is_final`, a failure is only logged."""
        if self.destination is None or self.args.process_index or (self.args.hub_strategy == "end" and not is_final):
            return
        try:
            push_detectors(adapters[self.pushed_count :], self.destination)
            self.pushed_count = len(adapters)
        except RFPromptError as error:
            if is_final:
                command = self.destination.format_push_command(self.output_dir)
                raise HubError(
                    f"{error} The training is safe in {self.output_dir}; push it with: {command}"
                ) from error
            logger.warning("%s Training continues, and the push is retried after the next task.", error)
