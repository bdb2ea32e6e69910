"""This process's place among those that torchrun started."""

import os


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def is_main_process() -> bool:
    """The others help to train, and write nothing."""
    return process_count() == 1 or int(os.environ["RANK"]) == 0
