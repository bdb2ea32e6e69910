"""Candidates that were never made."""

from otx_opt.entities.report import Candidate


def candidate(name, speedup, distance=0.1, drop=0.0, implied=None, error=0.5, distance_error=0):
    return Candidate(
        name=name,
        technique="",
        input_size=(1, 1),
        weights="",
        score=0,
        size_bytes=1,
        latency_ms=10 / speedup,
        speedup=speedup,
        speedup_interval=(speedup * 0.98, speedup * 1.02),
        distance=distance,
        distance_error=distance_error,
        implied_drop=distance if implied is None else implied,
        drop=drop,
        drop_interval=(drop - 1.96 * error, drop + 1.96 * error),
    )
