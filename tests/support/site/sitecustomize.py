"""Gives the processes that tests start the counting timer and short timeouts, once they import those modules."""

import importlib.machinery
import os
import sys
import time


def counting_timer():
    from otx_opt.runtimes.counting_timer import CountingTimer

    class Unhurried(CountingTimer):
        def compare(self, *arguments):
            time.sleep(0.15)  # so that a test can stop the process in this step
            return super().compare(*arguments)

    return {"timer": Unhurried()}


CHANGES = {
    "otx_opt.runtimes.timing": counting_timer,
    "otx_opt_api.engine.heartbeat": lambda: {"DEAD_AFTER_SECONDS": 8, "_BEAT_SECONDS": 0.5},
    "otx_opt_api.routes.jobs": lambda: {"_QUIET_SECONDS": 0.5},
}


class AfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in CHANGES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            for key, value in CHANGES[name]().items():
                assert hasattr(module, key), key
                setattr(module, key, value)

        spec.loader.exec_module = execute_and_change
        return spec


if not os.environ.get("REAL_TIMER"):
    sys.meta_path.insert(0, AfterImport)
