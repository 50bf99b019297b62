"""Take the files that a user put into a built folder along into the next build."""

import os
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from tracemill.engine.commit import swap
from tracemill.folder import manifest
from tracemill.storage.blobs import Blob, sha256_of

# Ours, but people edit them.
EDITABLE = ("README.md", "summary.md")


def try_link(source: str | Path, target: Path) -> bool:
    """False if the file system has no hard links, and the caller must copy."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def mirror(source: Path, twin: Path) -> None:
    """Give `twin` the content of `source`, and keep those of its folders that both have."""
    for entry in twin.iterdir():
        if entry.is_symlink() or not entry.is_dir():
            entry.unlink()
        elif not (source / entry.name).is_dir() or (source / entry.name).is_symlink():
            shutil.rmtree(entry)
    for entry in source.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            (twin / entry.name).mkdir(exist_ok=True)
            mirror(entry, twin / entry.name)
            shutil.copystat(entry, twin / entry.name)
        elif entry.is_symlink() or not try_link(entry, twin / entry.name):
            shutil.copy2(entry, twin / entry.name, follow_symlinks=False)
    swap.sync(str(twin))


def kept_name(name: str, number: int) -> str:
    return f"{name}.kept{number if number > 1 else ''}"


def kept_warning(path: str, kept: str) -> str:
    return f"the build has its own {path}; yours is now {kept}"


def carry_over(old: Path, new: Path, ours: Mapping[str, Blob]) -> list[str]:
    """Gives a warning for each file that had to take another name."""
    warnings = []
    our_folders = {parent.as_posix() for path in ours for parent in Path(path).parents}

    def free_name(target: Path, relative: str) -> Path:
        if not os.path.lexists(target):
            return target
        names = (target.with_name(kept_name(target.name, number)) for number in count(1))
        free = next(n for n in names if not os.path.lexists(n) and not os.path.lexists(old / n.relative_to(new)))
        warnings.append(kept_warning(relative, free.name))
        return free

    def visit(folder: Path, twin: Path) -> None:
        for source in sorted(folder.iterdir()):
            relative, target = source.relative_to(old).as_posix(), twin / source.name
            edited = relative in EDITABLE and relative in ours and sha256_of(str(source)) != ours[relative].sha256
            if relative in (manifest.NAME, manifest.CACHE_FOLDER) or (relative in ours and not edited):
                continue
            if source.is_dir() and not source.is_symlink():
                target = target if target.is_dir() else free_name(target, relative)
                existed = target.exists()
                target.mkdir(exist_ok=True)
                visit(source, target)
                if relative in our_folders and not existed and not any(target.iterdir()):
                    target.rmdir()
                elif not existed:
                    shutil.copystat(source, target)
            elif source.is_symlink():
                free_name(target, relative).symlink_to(os.readlink(source))
            elif not try_link(source, target := free_name(target, relative)):
                shutil.copy2(source, target)

    visit(old, new)
    return warnings
