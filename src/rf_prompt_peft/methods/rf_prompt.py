from rf_prompt_peft.methods.base import Lesson, Method


class RFPrompt(Method):
    """The paper's method. The model computes its losses, so the method only adds an expert for each new task."""

    def before_task(self, lesson: Lesson) -> None:
        if lesson.index > 0:
            lesson.model.add_expert(queries=lesson.compute_mean_fake_query()[None])
