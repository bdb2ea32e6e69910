"""Keypoints: a pose for each object."""

from otx_opt_tasks.keypoints.task import KeypointsTask

__all__ = ["KeypointsTask"]
