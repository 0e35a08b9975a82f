"""The file: a NumPy .npz archive of numbered arrays, and a JSON header that refers to them."""

import json
import os
import stat
import uuid
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fvgp_jax.saving.encoding import Decoder, Encoder, OwnError
from fvgp_jax.saving.migrations import from_version_1

FORMAT, VERSION = "fvgp_jax", 2

# `save` compresses nothing. A file that was compressed since may inflate by this factor, or to this
# many bytes.
_INFLATION, _ANY_FILE = 100, 2**26


def save(path: str | os.PathLike[str], value: Any) -> None:
    """Write a `Posterior`, `Fit`, `Samples`, `Stations`, `MixtureFit`, `Mixture` or a GP class.

    Dicts and lists of these, of arrays and of numbers work too. Functions of your own are not
    written: `load` asks for them again. The file at `path` is replaced whole or not at all, and
    keeps its permissions.
    """
    encoder = Encoder()
    with jax.enable_x64(True):
        header = json.dumps({"format": FORMAT, "version": VERSION, "value": encoder.encode(value)})
        try:
            Decoder(encoder.arrays.__getitem__, encoder.own()).decode_all(
                json.loads(header)["value"]
            )
        except Exception as error:
            raise ValueError(f"This would not load again, so it was not saved: {error}") from error
    arrays: dict[str, Any] = {str(i): array for i, array in enumerate(encoder.arrays)}
    target = Path(path).resolve()
    mode = _mode_to_keep(target)
    draft = target.with_name(f".{uuid.uuid4().hex}")
    try:
        with open(
            draft, "xb", opener=partial(os.open, mode=0o666 if mode is None else 0o600)
        ) as file:
            np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _mode_to_keep(target: Path) -> int | None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist.")
    if not target.exists():
        return None
    if not target.is_file() or not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only or no ordinary file, so it is not replaced.")
    return stat.S_IMODE(target.stat().st_mode)


def load(path: str | os.PathLike[str], **own: Any) -> Any:
    """Read what `save` wrote.

    Args:
        own: What could not be written, under the name of the argument that first took it:
            `kernel=my_kernel`, `gp_mean_function=my_mean`, `args=...`. If the file had several
            different ones of a name, pass a list, in their order. For params that hold a class of
            your own, such as a network, `params=` is any example of that structure.
    """
    with open(path, "rb") as file, jax.enable_x64(True):
        try:
            with zipfile.ZipFile(file) as archive:
                read = _Members(archive, os.fstat(file.fileno()).st_size)
                header = json.loads(read("header").tobytes())
                version = header["version"]
                if header["format"] != FORMAT or type(version) is not int or version < 1:
                    raise ValueError("its header is another's")
                if version <= VERSION:
                    value = from_version_1(header["value"]) if version == 1 else header["value"]
                    return Decoder(read, own).decode_all(value)
        except OwnError as error:
            raise error.args[0] from error.__cause__
        except Exception as error:  # damage shows in zipfile, NumPy, json or any of our checks
            raise ValueError(
                f"{path} was not written by fvgp_jax.save, or it is cut short or damaged "
                f"({type(error).__name__}: {error})."
            ) from error
    raise ValueError(
        f"{path} has format version {version}, and this fvgp_jax reads up to {VERSION}. "
        "Upgrade fvgp_jax."
    )


class _Members:
    """Reads the arrays that are asked for, and no others."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self.archive, self.room = archive, max(_INFLATION * size, _ANY_FILE)

    def __call__(self, name: int | str) -> np.ndarray:
        member = self.archive.getinfo(f"{name}.npy")
        self.room -= member.file_size
        if self.room < 0:
            raise ValueError(
                f"it inflates over {_INFLATION} times; if you compressed it, store it uncompressed"
            )
        with self.archive.open(member) as stream:
            array = np.lib.format.read_array(stream)
            if stream.read(1):  # reaching the end is also what makes zipfile test the checksum
                raise ValueError(f"{member.filename} is longer than its array")
        return array
