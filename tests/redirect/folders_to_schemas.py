"""Gives each journal that a test names by a folder a PostgreSQL schema instead."""

import hashlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def install():
    if url := os.environ.get("TESTS_POSTGRES"):
        if "bonnie.journal" in sys.modules:
            redirect(sys.modules["bonnie.journal"], url)
        else:
            sys.meta_path.insert(0, OnImport(url))


def redirect(module, url):
    pick_backend = module.pick_backend

    def pick_postgres(place, create):
        if isinstance(place, Path):
            if create:
                place.mkdir(parents=True, exist_ok=True)  # for workspaces
            place = url.format(schema=f"test_{hashlib.sha256(bytes(place.absolute())).hexdigest()[:24]}")
        return pick_backend(place, create)

    module.pick_backend = pick_postgres


class OnImport:
    """Waits for Bonnie's own import, so that a process that never needs it stays quick."""

    def __init__(self, url):
        self.url = url

    def find_spec(self, name, path, target=None):
        if name != "bonnie.journal":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), redirect(module, self.url))
        return spec
