"""A dataset as it lies in a bucket.

objects/<sha256>    every file of every version, once
v3/manifest.json    which objects version 3 has, under which names
latest.json         the layout's format, and the newest version's number
"""

import msgspec

from capflow.errors import DataError
from capflow.sources.remote_files import NoSuchObjectError, fetch_bytes
from capflow.versions.manifest import MANIFEST_NAME

PUSHED_FORMAT = 1
OBJECTS = "objects"
POINTER = "latest.json"


class Pointer(msgspec.Struct):
    format: int
    version: int = 0


def manifest_address(address: str, version: int) -> str:
    return f"{address}/v{version}/{MANIFEST_NAME}"


def latest_pushed(address: str) -> int | None:
    try:
        pointer = msgspec.json.decode(fetch_bytes(f"{address}/{POINTER}"), type=Pointer)
    except NoSuchObjectError:
        return None
    except msgspec.DecodeError:
        raise DataError(f"{address}/{POINTER} is damaged, or is not capflow's; check the address") from None
    if pointer.format > PUSHED_FORMAT:
        raise DataError(f"{address} has format {pointer.format}, from a newer capflow; upgrade capflow")
    return pointer.version


def pushed_manifest(address: str, version: int) -> bytes | None:
    try:
        return fetch_bytes(manifest_address(address, version))
    except NoSuchObjectError:
        return None
