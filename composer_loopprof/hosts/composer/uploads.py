"""Uploads through the Trainer's loggers. Runs on the saver's thread."""

import posixpath
from pathlib import Path
from typing import Any

from composer.loggers import RemoteUploaderDownloader

from ...store.names import free_version, versioned


def upload(logger: Any, state: Any, name: str, path: Path, overwrite: bool) -> None:
    errors = []
    for destination in logger.destinations:
        try:
            if type(destination).upload_file is RemoteUploaderDownloader.upload_file:
                _upload_to_its_store(destination, name, path, overwrite)
            else:
                destination.upload_file(
                    state=state, remote_file_name=name, file_path=path, overwrite=overwrite
                )
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _upload_to_its_store(uploader: Any, name: str, path: Path, overwrite: bool) -> None:
    """Past the uploader's queue: a failure in there is raised later, inside the training loop."""
    store = uploader.remote_backend
    folder, name = posixpath.split(uploader._remote_file_name(name))

    def is_taken(name: str) -> bool:
        try:
            store.get_object_size(posixpath.join(folder, name))
        except FileNotFoundError:
            return False
        return True

    version = 1 if overwrite else free_version(name, is_taken)
    store.upload_object(object_name=posixpath.join(folder, versioned(name, version)), filename=path)
