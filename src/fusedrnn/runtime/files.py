"""Finding a text file's encoding, and writing a file so that readers, and a crash, see all of it or none."""

import errno
import glob
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_KEPT_LETTERS, _RANDOM_BYTES = 50, 8  # of a temporary file's name
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def encoding_of(data: bytes) -> str:
    """Anything but Unicode is called UTF-8, and so fails to decode: a guess at a code page is too often wrong."""
    import chardet

    found = chardet.detect(data, include_encodings=_UNICODE, no_match_encoding="utf-8", max_bytes=len(data) + 1)
    return found["encoding"] or "utf-8"


def write_atomically(path: Path, contents: bytes, durable: bool = True) -> None:
    """A link is followed, and an old file's permissions are kept. Unless `durable`, a power cut may damage it."""
    write_together({path: contents}, durable)


def write_together(files: Mapping[Path, bytes], durable: bool = True) -> None:
    """Writes each file atomically, and replaces none until all of them are on the disk."""
    with ExitStack() as stack:
        for replace in [stack.enter_context(_staged(path, contents, durable)) for path, contents in files.items()]:
            replace()


@contextmanager
def _staged(path: Path, contents: bytes, durable: bool) -> Iterator[Callable[[], object]]:
    """Writes a temporary file, and yields the function that puts it in its place."""
    target = Path(os.path.realpath(path))
    temporary = target.parent / f"{target.name[:_KEPT_LETTERS]}.{os.urandom(_RANDOM_BYTES).hex()}.tmp"

    def replace() -> None:
        with _errors_naming(path):
            target.write_bytes(contents) if is_special else temporary.replace(target)

    try:
        with _errors_naming(path):
            if target.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            if not (is_special := target.exists() and not target.is_file()):  # a pipe or a device cannot be replaced
                with open(temporary, "xb") as file:
                    with suppress(FileNotFoundError):
                        temporary.chmod(stat.S_IMODE(target.stat().st_mode))
                    file.write(contents)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
        yield replace
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None


def remove_leftovers(path: Path) -> None:
    """Removes the temporary files of killed writes to `path`. No write to it may be under way."""
    pattern = f"{glob.escape(path.name[:_KEPT_LETTERS])}.{'[0-9a-f]' * 2 * _RANDOM_BYTES}.tmp"
    for leftover in path.parent.glob(pattern):
        leftover.unlink()
