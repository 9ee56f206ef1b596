"""The base class of outputs that write to a local or remote directory."""

import os
import re
from functools import cached_property
from pathlib import Path

import polars as pl

from reshelve.connector import Output
from reshelve.errors import Refused
from reshelve.options.locations import PathOrUrl, RemoteOptions, to_location
from reshelve.storage import Storage
from reshelve.storage.local import LocalStorage
from reshelve_connectors.bfs.profiles import VERSION_SUFFIX


class LocalOutput(RemoteOptions, Output):
    #: The directory to write to, or its smb://, s3:// or sftp:// URL. It is created if missing.
    path: PathOrUrl
    #: For a URL: if false, the copy of a private document inherits its directory's permissions.
    keep_private: bool = True

    @cached_property
    def _location(self) -> str:
        return to_location(self.path)

    def location(self) -> str:
        return self._location

    def storage(self) -> Storage:
        if isinstance(self.path, str):
            return self._build_remote_storage(self.path, keep_private=self.keep_private)
        return LocalStorage()

    def check(self) -> None:
        if isinstance(self.path, str):
            self._check_remote(self.path, must_exist=False)
            return
        if not self.keep_private:
            raise Refused("keep_private requires a URL; remove the option and use chmod instead")
        path = Path(os.path.realpath(self.path))
        existing_ancestor = next(
            p for p in (path, *path.parents) if os.path.lexists(p) or p == p.parent
        )
        if not os.path.isdir(existing_ancestor):
            raise Refused(f"{existing_ancestor} is not a directory; set path to a directory")
        if not os.access(
            existing_ancestor, os.W_OK | os.X_OK | (os.R_OK if existing_ancestor == path else 0)
        ):
            raise Refused(f"cannot write in {existing_ancestor}; change path or its permissions")

    def owner_of(self, name: pl.Expr) -> pl.Expr:
        sidecar_pattern = rf"{re.escape(self.layout.sidecar_suffix)}({VERSION_SUFFIX})?$"
        return name.str.replace(sidecar_pattern, "${1}")
