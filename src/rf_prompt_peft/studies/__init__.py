"""Studies: sets of runs that differ in a few options, defined by one YAML file and summarized in one table."""

from rf_prompt_peft.studies.formats import as_latex, as_markdown
from rf_prompt_peft.studies.reading import SHIPPED_STUDIES, read_study
from rf_prompt_peft.studies.run import run_study
from rf_prompt_peft.studies.study import Study
from rf_prompt_peft.studies.table import Table

__all__ = ["SHIPPED_STUDIES", "Study", "Table", "as_latex", "as_markdown", "read_study", "run_study"]
