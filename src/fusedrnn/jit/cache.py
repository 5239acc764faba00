"""Object code on disk. Nothing here is ever an error: a miss only costs a compilation."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from fusedrnn.runtime import debug
from fusedrnn.runtime.files import write_atomically

SUFFIX = ".kernel"
_MAGIC = b"fusedrnn object 1\n"
_LARGEST_ENTRY = 16 << 20


def directory() -> Path:
    if chosen := os.environ.get("FUSEDRNN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("fusedrnn", appauthor=False)


def _header(name: str, code: bytes) -> bytes:
    """The name is hashed too, so that one entry copied over another counts as damaged."""
    return _MAGIC + hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    try:
        with open(directory() / name, "rb") as file:
            header, code = file.read(len(_header(name, b""))), file.read(_LARGEST_ENTRY)
    except OSError:
        return None
    if header == _header(name, code):
        return code
    debug.log(f"cache entry {name} is damaged")
    return None


def write(name: str, code: bytes) -> None:
    if len(code) <= _LARGEST_ENTRY:
        write_file(name, _header(name, code) + code)


def write_file(name: str, contents: bytes) -> None:
    try:
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(directory() / name, contents, durable=False)
    except OSError as error:
        debug.log(f"cannot write to the cache: {error}")


def entry_sizes() -> list[int]:
    sizes = []
    for path in directory().glob(f"*{SUFFIX}"):
        with suppress(OSError):
            sizes.append(path.stat().st_size)
    return sizes
