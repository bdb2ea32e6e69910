"""Object detection."""

from otx_opt_tasks.detection.task import DetectionTask

__all__ = ["DetectionTask"]
