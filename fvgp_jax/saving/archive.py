"""The file: a NumPy .npz archive of numbered arrays, and a JSON header that refers to them."""

import io
import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fvgp_jax.saving.encoding import Decoder, Encoder

FORMAT, VERSION = "fvgp_jax", 1


def save(path: str | os.PathLike[str], value: Any) -> None:
    """Write a `Posterior`, `Fit`, `Samples`, `MixtureFit`, `Mixture`, `GP`, `fvGP` or `GGMP`.

    Dicts and lists of these, of arrays and of numbers work too. Functions of your own are not
    written: `load` asks for them again. The file at `path` is replaced whole or not at all.
    """
    encoder = Encoder()
    header = {"format": FORMAT, "version": VERSION, "value": encoder.encode(value)}
    arrays: dict[str, Any] = {str(i): array for i, array in enumerate(encoder.arrays)}
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], **own: Any) -> Any:
    """Read what `save` wrote.

    Args:
        own: What could not be written, under the name of the argument that first took it:
            `kernel=my_kernel`, `gp_mean_function=my_mean`, `args=...`. For params that hold a
            class of your own, such as a network, `params=` is any example of that structure.
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(
                        io.BytesIO(archive.read(name))
                    )
                    for name in archive.namelist()
                }
            header = json.loads(arrays["header"].tobytes())
            version = header["version"] if header["format"] == FORMAT else None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, TypeError, ValueError):
            version = None
    if not isinstance(version, int):
        raise ValueError(f"{path} was not written by fvgp_jax.save, or it is cut short or damaged.")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this fvgp_jax reads up to {VERSION}. "
            "Upgrade fvgp_jax."
        )
    decoder = Decoder(arrays, own)
    value = decoder.decode(header["value"])
    for name in own.keys() - decoder.asked:
        raise TypeError(
            f"{path} needs no {name}=. It asks for {sorted(decoder.asked) or 'nothing'}."
        )
    return value
