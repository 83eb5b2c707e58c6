"""Learn four small tasks that ship with the package, on a CPU. Accepts train's options."""

from rf_prompt_cli.commands.train import add_arguments, run

__all__ = ["add_arguments", "run"]
