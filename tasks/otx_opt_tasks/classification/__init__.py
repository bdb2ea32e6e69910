"""Single-label image classification."""

from otx_opt_tasks.classification.task import ClassificationTask

__all__ = ["ClassificationTask"]
