"""Tells, where it can, that a journal's disk will not last."""

import logging
import os
from pathlib import Path

log = logging.getLogger("bonnie")

MOUNTS = Path("/proc/self/mountinfo")
REMEDY = (
    "Set BONNIE_JOURNAL to a postgresql:// URL (pip install 'bonnie[postgres]'),"
    " or to a folder on a local disk that lasts, or runs and replies will be lost."
)

# Those whose root disk is made afresh for each deployment, by a variable that each sets.
_PLATFORMS = {
    "DYNO": "Heroku",
    "K_SERVICE": "Cloud Run",
    "RENDER": "Render",
    "RAILWAY_PROJECT_ID": "Railway",
    "FLY_APP_NAME": "Fly.io",
    "KUBERNETES_SERVICE_HOST": "Kubernetes",
}
_NETWORK = ("nfs", "nfs4", "cifs", "smb3", "fuse.sshfs", "fuse.gcsfuse", "fuse.s3fs")


def durability_warning(folder: Path) -> str:
    """Why the folder is no place for a journal, or nothing. The folder need not exist yet."""
    device = nearest_existing(folder).stat().st_dev
    kind = _file_system(device)
    if kind in _NETWORK:
        return f"The journal in {folder} is on a network file system ({kind}), where SQLite is not safe."
    if kind in ("tmpfs", "ramfs"):
        return f"The journal in {folder} is in memory ({kind}), and goes when the machine restarts."
    if device == Path("/").stat().st_dev:
        for variable, platform in _PLATFORMS.items():
            if os.environ.get(variable):
                return f"The journal in {folder} is on a disk that {platform} discards at each deployment."
    if kind == "overlay":
        return f"The journal in {folder} is in a container's own layer, and goes with the container."
    return ""


def warn(folder: Path) -> None:
    if not os.environ.get("BONNIE_DEV_ROOT") and (reason := durability_warning(folder)):
        log.warning("%s %s", reason, REMEDY)


def nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if os.path.exists(each))


def _file_system(device: int) -> str:
    try:
        mounts = MOUNTS.read_text(errors="replace").split("\n")
    except OSError:  # not Linux
        return ""
    number = f"{os.major(device)}:{os.minor(device)}"
    kinds = (
        line.partition(" - ")[2].partition(" ")[0] for line in mounts if line.split(" ")[2:3] == [number]
    )
    return next(kinds, "")
