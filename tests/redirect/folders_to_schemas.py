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
        if not isinstance(place, Path):
            return pick_backend(place, create)
        schema = f"folder_{hashlib.sha256(bytes(place.absolute())).hexdigest()[:24]}"
        backend = pick_backend(url.format(schema=schema), create)
        if create:  # workspaces still need the folder
            open_schema = backend.open
            backend.open = lambda: (place.mkdir(parents=True, exist_ok=True), open_schema())[1]
        return backend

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
