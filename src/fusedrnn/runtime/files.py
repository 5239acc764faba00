"""Writing a file so that readers, and a crash, see the whole of it or none."""

import os
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, contents: bytes, durable: bool = True) -> None:
    """Unless `durable`, a power cut may leave the file damaged."""
    temporary = path.with_name(f"{path.name[:200]}.{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.write(contents)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
