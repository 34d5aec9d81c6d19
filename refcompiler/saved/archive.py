"""Our part of a saved function, which is user data: every later release must go on reading each version.

Version 1 is a ZIP archive of these members.

    manifest.json   "format", "version", "release" (a digest of the source that wrote it), "torch", "options",
                    "default_dtype", "deterministic", "ambient" and "operands". Other keys describe `built`
    aten            the ATen graph, before the cut between forward and backward, and AOTAutograd's records of it
    captured        Dynamo's graph, for second derivatives and for inputs that no kernel can take; may be missing
    extensions      the user's passes, lowerings and then each loop pass, by name; missing if there are none, and empty
                    if they have no name
    built           plans and machine code, which only the same release reads

The last is a cache. The others name no class of ours, and are enough to compile the function again.
"""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

from refcompiler.ir.errors import RefcompilerError

FORMAT, VERSION = "refcompiler saved function", 1
_MANIFEST = "manifest.json"


def write(manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_MANIFEST, json.dumps({"format": FORMAT, "version": VERSION, **manifest}))
        for name, contents in members.items():
            archive.writestr(name, contents)
    return file.getvalue()


def read(data: bytes) -> tuple[dict[str, Any], dict[str, bytes]]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise RefcompilerError(f"this saved function is truncated or damaged: {error}") from None
    manifest = json.loads(members.pop(_MANIFEST, b"{}"))
    if manifest.get("format") != FORMAT:
        raise RefcompilerError("this is not a function that refcompiler saved")
    if manifest["version"] > VERSION:
        raise RefcompilerError(
            f"this function was saved in format version {manifest['version']}, and this release of refcompiler reads "
            f"up to version {VERSION}: upgrade it"
        )
    return manifest, members
