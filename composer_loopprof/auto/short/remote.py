"""Keeps a short run from changing what is stored on other machines, by dropping its writes."""

import os
from concurrent.futures import Future
from typing import Any

from .patches import wrap_on_import

_S3_READS = ("Get", "Head", "List", "Select", "CreateSession")
_S3_REPLY = {"ETag": "", "UploadId": "", "ResponseMetadata": {"HTTPStatusCode": 200}}
_FSSPEC_PROTOCOLS = {"gs", "abfs", "adl", "oci", "oss", "hf", "dbfs", "hdfs", "webhdfs", "ftp", "sftp", "smb"}
_FSSPEC_WRITES = (
    *("put", "put_file", "pipe", "pipe_file", "mkdir", "makedirs"),
    *("copy", "cp_file", "mv", "rm", "rm_file", "rmdir"),
)
_COMPOSER_STORES = ("GCS", "Libcloud", "MLFlow", "OCI", "SFTP", "UC")
_HUB_WRITES = (
    *("create_commit", "preupload_lfs_files", "upload_file", "upload_folder", "upload_large_folder"),
    *("delete_repo", "move_repo", "delete_branch", "create_tag", "delete_tag", "super_squash_history"),
    *("permanently_delete_lfs_files", "batch_bucket_files", "sync_bucket", "copy_files", "delete_bucket"),
)


def drop_writes() -> None:
    # boto3 and s3fs, and so all uploads to S3, come through these two.
    wrap_on_import("botocore.client:BaseClient._make_api_call", _call_s3)
    wrap_on_import("aiobotocore.client:AioBaseClient._make_api_call", _call_s3_async)
    wrap_on_import("fsspec.spec:_Cached.__call__", _make_file_system)
    for store in _COMPOSER_STORES:
        wrap_on_import(f"composer.utils.object_store:{store}ObjectStore.upload_object", _skip)
    for name in _HUB_WRITES:
        wrap_on_import(f"huggingface_hub.hf_api:HfApi.{name}", _skip)
        wrap_on_import(f"huggingface_hub.hf_api:{name}", _skip)  # a method that is bound already


def _skip(*_: Any, run_as_future: bool = False, **__: Any) -> "Future[None] | None":
    """Does nothing. Transformers pushes to the Hub in the background, and asks later if that is done."""
    done: Future[None] = Future()
    done.set_result(None)
    return done if run_as_future else None


def _is_s3_write(client: Any, operation: str) -> bool:
    return client.meta.service_model.service_name == "s3" and not operation.startswith(_S3_READS)


def _call_s3(original: Any, client: Any, operation: str, arguments: Any) -> Any:
    return dict(_S3_REPLY) if _is_s3_write(client, operation) else original(client, operation, arguments)


async def _call_s3_async(original: Any, client: Any, operation: str, arguments: Any) -> Any:
    if _is_s3_write(client, operation):
        return dict(_S3_REPLY)
    return await original(client, operation, arguments)


def _make_file_system(make: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Changes the instance, since fsspec puts the methods of a cloud's file system there."""
    files = make(kind, *args, **kwargs)

    def open_file(path: Any, mode: str = "rb", *others: Any, **options: Any) -> Any:
        if set(mode) & set("wax+"):
            return open(os.devnull, "wb" if "b" in mode else "w")
        return kind.open(files, path, mode, *others, **options)

    if _FSSPEC_PROTOCOLS.intersection([kind.protocol] if isinstance(kind.protocol, str) else kind.protocol):
        vars(files).update(dict.fromkeys(_FSSPEC_WRITES, _skip), open=open_file)
    return files
