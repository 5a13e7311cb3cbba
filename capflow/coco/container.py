"""The index file: a format mark, the records' text, named arrays, a header that places them, and a checksum."""

import mmap
import struct
import zlib
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from capflow.errors import DataError

FORMAT_VERSION = 1
SUFFIX = ".cocoindex"

_MARK = b"capflow coco"
_OPENING = struct.Struct("<12sI")
_HEADER_SIZE = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 64


class ContainerHeader(msgspec.Struct):
    source_digest: str
    arrays: dict[str, tuple[int, str, tuple[int, ...]]]


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._checksum = 0
        self._arrays: dict[str, tuple[int, str, tuple[int, ...]]] = {}
        self.size = 0
        self.add_text(_OPENING.pack(_MARK, FORMAT_VERSION))

    def add_text(self, data: bytes | memoryview) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        self._file.write(data)
        self.size += len(data)

    def add_array(self, name: str, values: NDArray[Any]) -> None:
        self.add_text(bytes(-self.size % _ALIGNMENT))
        self._arrays[name] = (self.size, values.dtype.str, values.shape)
        self.add_text(values.reshape(-1).view(np.uint8).data)

    def finish(self, source_digest: str) -> None:
        header = msgspec.json.encode(ContainerHeader(source_digest, self._arrays))
        self.add_text(header + _HEADER_SIZE.pack(len(header)))
        self.add_text(_CHECKSUM.pack(self._checksum))
        self._file.flush()


class Container:
    def __init__(self, content: mmap.mmap | bytes) -> None:
        self.content = content
        try:
            mark, version = _OPENING.unpack_from(content)
            end = len(content) - _CHECKSUM.size - _HEADER_SIZE.size
            if mark == _MARK and version == FORMAT_VERSION:
                start = end - _HEADER_SIZE.unpack_from(content, end)[0]
                self.header = msgspec.json.decode(content[start:end], type=ContainerHeader)
                return
        except (struct.error, ValueError):
            mark = b""
        if mark == _MARK:
            raise DataError(f"the annotation index has format {version}, not {FORMAT_VERSION}; upgrade capflow")
        raise DataError("the annotation index is damaged; build the dataset again")

    @classmethod
    def of_file(cls, file: IO[bytes]) -> "Container":
        return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.seek(0, 2) else b"")

    @classmethod
    def at(cls, path: Path) -> "Container":
        with path.open("rb") as file:
            return cls.of_file(file)

    def __contains__(self, name: str) -> bool:
        return name in self.header.arrays

    def __getitem__(self, name: str) -> NDArray[Any]:
        offset, dtype, shape = self.header.arrays[name]
        return np.ndarray(shape, dtype, self.content, offset)

    def is_intact(self) -> bool:
        """Reads the whole file."""
        body = memoryview(self.content)[: -_CHECKSUM.size]
        return _CHECKSUM.pack(zlib.crc32(body)) == self.content[-_CHECKSUM.size :]
