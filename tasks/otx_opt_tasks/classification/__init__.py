"""Image classification, with one class for each image or any number."""

from otx_opt_tasks.classification.task import ClassificationTask

__all__ = ["ClassificationTask"]
