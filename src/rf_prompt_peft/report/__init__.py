"""Self-contained HTML reports of runs, and export of their plots as image files."""

from rf_prompt_peft.report.writing import REPORT_NAME, write_report, write_run_report

__all__ = ["REPORT_NAME", "write_report", "write_run_report"]
