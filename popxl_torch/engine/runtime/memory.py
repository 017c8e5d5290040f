"""Where a remote buffer is stored: on the device, in host memory or in mapped files."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

import torch
from torch import Tensor

from ..backends.cpu.allocator import empty_in_huge_pages
from ..ir.graph import Spec

HOST = torch.device("cpu")
_SMALLEST_FILE = 1 << 16  # bytes; less is not worth a mapping


@dataclass(frozen=True)
class BufferLocation:
    """A device's memory, or with a `folder`, files that are mapped into the host's."""

    device: torch.device
    folder: Optional[Path] = None

    def empty(self, spec: Spec) -> Tensor:
        size = self._file_size(spec)
        if not size:
            return torch.empty(spec.shape, dtype=spec.dtype.storage, device=self.device)
        # The name goes at once, so the space is freed with the tensor, or with the process.
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix="offload-") as file:
            self._reserve(file.fileno(), size)
            name = f"/dev/fd/{file.fileno()}"  # PyTorch takes only paths in UTF-8.
            mapped = torch.from_file(name, shared=True, size=size, dtype=torch.uint8)
        return mapped.view(spec.dtype.storage).view(spec.shape)

    def copy(self, value: Tensor, spec: Spec) -> Tensor:
        """Return a copy to keep. All of it is written, so in host memory it gets huge pages."""
        in_memory = self.device == HOST and not self._file_size(spec)
        room = (
            empty_in_huge_pages(spec.shape, spec.dtype.storage) if in_memory else self.empty(spec)
        )
        return room.copy_(value)

    def keep(self, value: Tensor, spec: Spec) -> Tensor:
        """Return `value` if it is stored here, or else a new copy: an old one may be in use."""
        in_file = value.is_cpu and value.untyped_storage().filename is not None
        is_here = in_file if self._file_size(spec) else value.device == self.device
        return value if is_here else self.empty(spec).copy_(value)

    def _file_size(self, spec: Spec) -> int:
        if self.folder is None:
            return 0
        size = torch.Size(spec.shape).numel() * spec.dtype.storage.itemsize
        return size if size >= _SMALLEST_FILE else 0

    def _reserve(self, descriptor: int, size: int) -> None:
        """Allocate the file, so that a full disk raises now and not at the first write."""
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            message = f"Cannot offload {size:,} more bytes to {self.folder}: {error.strerror}"
            raise OSError(error.errno, message) from None
