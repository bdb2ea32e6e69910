"""Reads the float weights behind any candidate that a finished job kept, or that a cascade is made of."""

import io
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from otx_opt.entities.report import Report
from otx_opt.errors import InputError, first_line
from otx_opt.network.compact import CANDIDATE_WEIGHTS, State, expanded


class StoredWeights:
    def __init__(self, report: Report, read: Callable[[str], bytes], *, is_entity: bool) -> None:
        """A job that missed its budget left files, but no entity and no weights.pth."""
        self._read, self._version, self.file = read, report.format_version, cache(self._load)
        self._own = report.lineage(report.plain_candidate)[-1].weights if is_entity else None

    def state(self, revision: str) -> State:
        if revision == self._own:
            return self.file("weights.pth")["model"]
        if self._version == 1:
            return self.file(f"candidates/{revision}.pth")
        return expanded(self.file(CANDIDATE_WEIGHTS)[revision])

    def _load(self, key: str) -> dict[str, Any]:
        content = self._read(key)
        try:
            return torch.load(io.BytesIO(content), weights_only=True)
        except Exception as error:  # which kind depends on where the file is damaged
            raise InputError(f"{key} is damaged: {first_line(error)}") from error
