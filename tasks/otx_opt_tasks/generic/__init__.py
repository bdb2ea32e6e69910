"""Any image model, held close to its own outputs."""

from otx_opt_tasks.generic.task import GenericTask

__all__ = ["GenericTask"]
