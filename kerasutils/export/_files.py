"""Putting a finished export in place, so that nothing else is lost and nothing is half written."""

import os
import shutil
from pathlib import Path

from kerasutils.export.formats import Format


def check_replaceable(path: Path, format: Format) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    if path.suffix in format.companions:
        raise ValueError(
            f"The format {format.name!r} writes a second file with the suffix {path.suffix!r}. "
            f"End `filepath` in {format.suffix!r}."
        )
    for target in (path, *map(path.with_suffix, format.companions), *_overflow(path, format)):
        if target.is_dir() and not (format.is_folder and _is_empty_or_an_export(target)):
            raise ValueError(
                f"{str(target)!r} is a folder that holds no earlier export in this format, and "
                "exporting would replace it whole. Choose another path."
            )


def _is_empty_or_an_export(folder: Path) -> bool:
    return not any(folder.iterdir()) or (folder / "saved_model.pb").exists()


def _overflow(path: Path, format: Format) -> list[Path]:
    return [path.with_name(path.name + format.overflow)] if format.overflow else []


def draft_name(path: Path, format: Format) -> str:
    """A file that names its overflow needs its final name. The other writers mind the suffix."""
    return path.name if format.overflow else f"model{format.suffix}"


def put_in_place(draft: Path, path: Path, format: Format) -> None:
    """Move each file of `draft` to its place. If one fails, all the old ones come back."""
    moves: dict[Path, Path | None] = {}  # From each target to its new file, or None to remove it.
    if draft.is_dir() and path.is_dir():
        moves |= dict.fromkeys(path.glob("variables/variables.*"))  # There may be fewer shards now.
        moves |= {path / new.relative_to(draft): new for new in draft.rglob("*") if new.is_file()}
    else:
        moves |= {path.with_suffix(end): draft.with_suffix(end) for end in format.companions}
        for target, data in zip(_overflow(path, format), _overflow(draft, format), strict=True):
            if data.exists():
                moves[target] = data
            elif (
                target.exists() and path.exists() and os.fsencode(target.name) in path.read_bytes()
            ):
                moves[target] = None  # It holds the weights of the file that is being replaced.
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
