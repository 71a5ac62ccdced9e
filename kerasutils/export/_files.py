"""Putting a finished export in place, so that nothing else is lost and nothing is half written."""

import os
import shutil
from pathlib import Path

from kerasutils.export.formats import Format, format_of


def check_replaceable(path: Path, format: Format) -> None:
    """Raise unless all that an export would overwrite was written by an earlier one at `path`."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    is_folder = format.signature is None
    if path.is_dir() and not (is_folder and (_is_empty(path) or _format_at(path))):
        raise ValueError(
            f"{str(path)!r} is a folder that holds no earlier export in this format, and "
            "exporting would replace it whole. Choose another path."
        )
    if path.is_file() and not (_is_empty(path) or _format_at(path)):
        raise _in_the_way(path, path)


def _is_empty(path: Path) -> bool:
    return not (any(path.iterdir()) if path.is_dir() else path.stat().st_size)


def _format_at(path: Path) -> Format | None:
    try:
        return format_of(path)
    except (ValueError, FileNotFoundError):
        return None


def _in_the_way(target: Path, path: Path) -> ValueError:
    return ValueError(
        f"Exporting to {str(path)!r} would overwrite {str(target)!r}, which no earlier export to "
        "that path wrote. Choose another path, or remove the file."
    )


def _earlier_sidecar(path: Path) -> Path | None:
    """Give the file that holds the weights of the export at `path`, if there is one."""
    if (format := _format_at(path)) is None or format.sidecar is None:
        return None
    weights = format.sidecar.path(path)
    return weights if weights.is_file() and format.sidecar.is_own(path) else None


def draft_name(path: Path, format: Format) -> str:
    """A file that names its weights needs its final name. The other writers mind the suffix."""
    return path.name if format.sidecar and format.sidecar.is_named else f"model{format.suffix}"


def put_in_place(draft: Path, path: Path, format: Format) -> None:
    """Move each file of `draft` to its place. If one fails, all the old ones come back."""
    check_replaceable(path, format)  # Again, since an export takes a while.
    moves: dict[Path, Path | None] = {}  # From each target to its new file, or None to remove it.
    if draft.is_dir() and path.is_dir():
        moves |= dict.fromkeys(path.glob("variables/variables.*"))  # There may be fewer shards now.
        moves |= {path / new.relative_to(draft): new for new in draft.rglob("*") if new.is_file()}
    else:
        moves |= dict.fromkeys(filter(None, [_earlier_sidecar(path)]))
        if format.sidecar and (weights := format.sidecar.path(draft)).exists():
            if os.path.lexists(target := format.sidecar.path(path)) and target not in moves:
                raise _in_the_way(target, path)
            moves[target] = weights
        moves[path] = draft
    backups: dict[Path, Path | None] = {}
    try:
        for number, (target, new) in enumerate(moves.items()):
            backups[target] = _swap(target, new, backup=draft.with_name(f"{draft.name}.{number}"))
    except BaseException:
        for target, backup in backups.items():
            if backup is None:
                target.unlink(missing_ok=True)
            else:
                backup.replace(target)
        raise


def _swap(target: Path, new: Path | None, backup: Path) -> Path | None:
    """Replace `target` in one step, and give where its old contents are kept."""
    existed = target.exists()
    target.parent.mkdir(exist_ok=True)
    if existed and new is not None and new.is_file():
        shutil.copymode(target, new)
        shutil.copy2(target, backup)
    elif existed:
        target.replace(backup)
    if new is not None:
        os.replace(new, target)
    return backup if existed else None
