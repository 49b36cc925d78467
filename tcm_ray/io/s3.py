"""S3 through boto3, outlasting outages of a server that has answered before."""

import functools
import io
import os
import threading
import time
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from tcm_ray.errors import MissingError, TcmError, UnreachableError
from tcm_ray.io.fences import Guard

SCHEME = "s3://"
_OUTAGE_SECONDS = 600
_FIRST_CONTACT_SECONDS = 2  # a wrong endpoint should fail at once
_CONDITIONAL_ATTEMPTS = 5
_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "Throttling"}

T = TypeVar("T")
_upload_conditions: dict[str, dict[str, str]] = {}  # by location
_unconditional: set[str] = set()  # servers without conditional writes
_answered = threading.Event()
_creating = threading.Lock()


class _ForbiddenError(TcmError):
    pass


class _ChangedError(TcmError):
    pass


class _NotImplementedError(TcmError):
    pass


def client() -> Any:
    """This process's boto3 client."""
    with _creating:
        return _client(os.getpid(), os.environ.get("AWS_ENDPOINT_URL"))


@functools.cache
def _client(process: int, endpoint: str | None) -> Any:
    """The arguments key the cache: connections must not cross a fork."""
    import boto3
    from botocore.config import Config

    options = Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=30, max_pool_connections=32)
    made = boto3.session.Session().client("s3", config=options)
    for operation in ("PutObject", "CompleteMultipartUpload"):
        made.meta.events.register(f"provide-client-params.s3.{operation}", _add_condition)
    return made


def _add_condition(params: dict[str, Any], **context: Any) -> None:
    """`upload_file` takes no conditions, so they are added to the request that completes it."""
    params.update(_upload_conditions.get(f"{SCHEME}{params['Bucket']}/{params['Key']}", {}))


def expect_server() -> None:
    """Treats the server as known to exist, as it is to workers whose driver has reached it."""
    _answered.set()


def _address(location: str) -> dict[str, str]:
    bucket, _, key = location.removeprefix(SCHEME).partition("/")
    return {"Bucket": bucket, "Key": key}


def _patiently[T](location: str, action: Callable[[], T]) -> T:
    import boto3.exceptions
    import botocore.exceptions as boto
    import urllib3.exceptions

    broken = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, urllib3.exceptions.HTTPError)
    deadline = time.monotonic() + (_OUTAGE_SECONDS if _answered.is_set() else _FIRST_CONTACT_SECONDS)
    pause = 0.2
    while True:
        failure: BaseException
        try:
            result = action()
        except boto3.exceptions.S3UploadFailedError as error:
            failure = error.__context__ or error
        except (*broken, ConnectionError, boto3.exceptions.RetriesExceededError, boto.ClientError) as error:
            failure = error
        except boto.NoCredentialsError as error:
            raise TcmError(f"{location}: no AWS credentials; set AWS_ACCESS_KEY_ID or AWS_PROFILE") from error
        except boto.BotoCoreError as error:
            raise TcmError(f"{location}: {error}") from error
        else:
            _answered.set()
            return result
        if isinstance(failure, boto.ClientError):
            _raise_if_final(location, failure.response)
        if time.monotonic() > deadline:
            raise UnreachableError(f"{location}: S3 does not answer ({failure})") from failure
        time.sleep(pause)
        pause = min(pause * 2, 4)


def _raise_if_final(location: str, response: dict[str, Any]) -> None:
    code = response["Error"].get("Code")
    status = response["ResponseMetadata"]["HTTPStatusCode"]
    if status == 501 or code == "NotImplemented":
        raise _NotImplementedError(f"{location}: the server does not implement this request")
    if status >= 500 or status == 429 or code in _TRANSIENT_CODES:
        return
    _answered.set()
    if code == "NoSuchBucket":
        raise TcmError(f"{location}: the bucket {_address(location)['Bucket']} does not exist")
    if status == 404:
        raise MissingError(f"{location}: no such file")
    if status == 412 or code == "ConditionalRequestConflict":
        raise _ChangedError(f"{location}: changed while it was being read")
    if status == 416:
        raise TcmError(f"{location}: is shorter than expected")
    raise _ForbiddenError(f"{location}: S3 refused ({code}); check the credentials and their permissions")


def _head(location: str) -> dict[str, Any]:
    return _patiently(location, lambda: client().head_object(**_address(location)))


def size(location: str) -> int | None:
    """An object's length, or None if there is none."""
    try:
        return _head(location)["ContentLength"] if _address(location)["Key"] else None
    except MissingError:
        return None


def revision(location: str) -> str:
    """An object's ETag."""
    return _head(location)["ETag"]


def list_files(folder: str) -> dict[str, int]:
    """The size of every object below a prefix, by relative name."""
    bucket, prefix = _address(folder.rstrip("/") + "/").values()

    def listing() -> dict[str, int]:
        pages = client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        objects = (item for page in pages for item in page.get("Contents", []) if not item["Key"].endswith("/"))
        return dict(sorted((item["Key"].removeprefix(prefix), item["Size"]) for item in objects))

    return _patiently(folder, listing)


class _Stream(io.RawIOBase):
    """An object's bytes from any offset. After a broken connection it asks for the rest of the same version."""

    def __init__(self, location: str, offset: int = 0, end: int | None = None) -> None:
        self._location = location
        self._offset = offset
        self._end = end
        self._body: Any = None
        self._version: dict[str, str] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._end or 0}[whence]
        if target < 0:
            raise OSError("seek before the start")
        if target != self._offset:
            self._hang_up()
            self._offset = target
        return target

    def readinto(self, buffer: Any) -> int:
        if self._end is not None and self._offset >= self._end:
            return 0
        chunk = _patiently(self._location, lambda: self._receive(len(buffer)))
        buffer[: len(chunk)] = chunk
        self._offset += len(chunk)
        return len(chunk)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(1 << 20), b""))

    def _receive(self, count: int) -> bytes:
        if self._body is None:
            last = "" if self._end is None else self._end - 1
            wanted = {"Range": f"bytes={self._offset}-{last}"} if self._offset or self._end else {}
            response = client().get_object(**_address(self._location), **wanted, **self._version)
            self._body = response["Body"]
            self._version = {"IfMatch": response["ETag"]}
            self._end = self._offset + response["ContentLength"]
        try:
            return self._body.read(count)
        except BaseException:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None

    def close(self) -> None:
        self._hang_up()
        super().close()


def open_read(location: str) -> BinaryIO:
    """A seekable stream of an object."""
    return io.BufferedReader(_Stream(location, end=_head(location)["ContentLength"]), buffer_size=1 << 18)


def read(location: str, start: int, length: int | None) -> bytes:
    """An object's bytes from `start` on."""
    with _Stream(location, start, start + length if length else None) as stream:
        return stream.readall()


def download(location: str, path: str) -> None:
    """Copies an object to a local file."""
    _patiently(location, lambda: client().download_file(Filename=path, **_address(location)))


@functools.cache
def _check_bucket(bucket: str, endpoint: str) -> None:
    """Some servers create a misspelt bucket on the first write."""
    try:
        _patiently(SCHEME + bucket, lambda: client().head_bucket(Bucket=bucket))
    except MissingError as error:
        raise TcmError(f"{SCHEME}{bucket}: the bucket {bucket} does not exist") from error
    except _ForbiddenError:  # a policy may allow writing under a prefix and nothing else
        return


def _guarded(location: str, guard: Guard | None, change: Callable[..., object]) -> None:
    """Makes a change only if the object is still as it was when the guard passed.

    A job that is paused between the two can then not overwrite what its successor has written.
    """
    endpoint = client().meta.endpoint_url
    _check_bucket(_address(location)["Bucket"], endpoint)

    def attempt() -> None:
        condition: dict[str, str] = {}
        if guard and endpoint not in _unconditional:
            try:
                condition = {"IfMatch": revision(location)}
            except MissingError:
                condition = {"IfNoneMatch": "*"}
        if guard:
            guard()
        change(**condition)

    for _ in range(_CONDITIONAL_ATTEMPTS):
        try:
            return _patiently(location, attempt)
        except _NotImplementedError:
            _unconditional.add(endpoint)
        except (_ChangedError, MissingError):  # also by our own attempt, whose answer was lost
            continue
    raise TcmError(f"{location}: keeps changing while it is being written")


def upload(path: str, location: str, guard: Guard | None = None) -> None:
    """Copies a local file to an object, in parts if it is large."""

    def change(**condition: str) -> None:
        _upload_conditions[location] = condition
        try:
            client().upload_file(Filename=path, **_address(location))
        finally:
            _upload_conditions.pop(location, None)

    _guarded(location, guard, change)


def write(location: str, content: bytes, guard: Guard | None = None) -> None:
    """Stores bytes as an object."""
    _guarded(location, guard, functools.partial(client().put_object, Body=content, **_address(location)))


def remove(location: str, guard: Guard | None = None) -> None:
    """Removes an object, and all below it."""

    def delete(target: str, IfNoneMatch: str | None = None, **condition: str) -> None:
        if not IfNoneMatch:  # which means that it is not there
            client().delete_object(**_address(target), **condition)

    for target in [*(f"{location}/{name}" for name in list_files(location)), location]:
        _guarded(target, guard, functools.partial(delete, target))
