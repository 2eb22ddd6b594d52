"""`report.html`: one page on a finished run, which needs no other file and no network."""

from aatmatch_fast.report.page import write_report

__all__ = ["write_report"]
