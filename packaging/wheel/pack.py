#!/usr/bin/env python3
"""Packs a folder as a wheel, and adds the RECORD that lists its files: pack.py FOLDER WHEEL."""

import base64
import hashlib
import os
import stat
import sys
import time
import zipfile
from pathlib import Path

# The zip format has no date before 1980.
MIN_ZIP_TIME = 315_532_800


def add(wheel: zipfile.ZipFile, name: str, content: bytes, mode: int) -> None:
    modified = time.gmtime(max(int(os.environ["SOURCE_DATE_EPOCH"]), MIN_ZIP_TIME))
    entry = zipfile.ZipInfo(name, modified[:6])
    # pip makes a file executable only if the entry has the mode of an executable regular file.
    entry.external_attr = (stat.S_IFREG | mode) << 16
    wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)


def pack(folder: Path, destination: Path) -> None:
    (metadata,) = folder.glob("*.dist-info")
    record = []
    with zipfile.ZipFile(destination, "w") as wheel:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            name, content = str(file.relative_to(folder)), file.read_bytes()
            add(wheel, name, content, stat.S_IMODE(file.stat().st_mode))
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
            record.append(f"{name},sha256={digest},{len(content)}\n")
        name = f"{metadata.name}/RECORD"
        add(wheel, name, "".join([*record, f"{name},,\n"]).encode(), 0o644)


if __name__ == "__main__":
    pack(Path(sys.argv[1]), Path(sys.argv[2]))
