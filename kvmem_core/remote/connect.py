"""Opening a URL with obstore, and saying what went wrong without repeating a secret."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kvmem_core.errors import StorageError

# Given none of these sets, obstore would ask the cloud's instance metadata for keys.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_IN_HEADERS = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII)


class RemoteError(StorageError):
    """The shared tier did not do what was asked. It may later."""


class RefusedError(RemoteError):
    """It answered, and the settings are at fault."""


def folder_of(url: str) -> Path | None:
    return Path(unquote(url.removeprefix("file://"))) if url.startswith("file://") else None


def connect(url: str) -> Any:
    try:
        from obstore.store import LocalStore, S3Store
    except ModuleNotFoundError as error:
        raise StorageError(
            "remote_cache needs obstore. In your clone of kvmem, run: "
            'pip install ".[remote]" (the extra is kvmem[remote])'
        ) from error
    if folder := folder_of(url):
        try:
            folder.mkdir(0o700, exist_ok=True)  # a missing parent is more likely a missing mount
        except OSError as error:
            raise RefusedError(f"cannot use the shared tier {url}: {error.strerror}") from error
        return LocalStore(folder, automatic_cleanup=True)
    _check_credentials(url)
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    endpoint = _endpoint()
    settings: dict[str, Any] = {"endpoint": endpoint} if endpoint else {}
    try:
        return S3Store(
            bucket,
            prefix=prefix or None,
            # Callers give up much sooner. This only frees the thread.
            client_options={"allow_http": endpoint.startswith("http:"), "timeout": "180s"},
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=2)},
            **settings,
        )
    except Exception:  # noqa: BLE001  its text may quote a variable
        raise RefusedError(
            f"cannot use the shared tier {url}: an AWS_* variable is wrong"
        ) from None


def translate(url: str, error: BaseException) -> RemoteError:
    """A server's answer may quote the key and the signature, so only its codes are kept."""
    text = str(error)
    status = re.search(r"status code: (\d{3})", text)
    code = re.search(r"<Code>([A-Za-z.]{1,64})</Code>", text)
    system = re.search(r"([A-Z][a-z /-]+) \(os error \d+\)", text)
    answer = " ".join(match[1] for match in (status, code) if match)
    refused = True
    if "NoSuchBucket" in answer:
        cause = "there is no such bucket"
    elif answer.startswith(("401", "403")):
        cause = f"the credentials were refused ({answer}); check the AWS_* keys and their rights"
    elif answer.startswith(("3", "400", "404", "405")) or "redirect without" in text:
        cause = (
            f"the request was refused ({answer or 'redirect'}); check AWS_REGION and the endpoint"
        )
    elif system and folder_of(url):
        cause = system[1]
    else:
        refused, cause = False, f"it answered {answer}" if answer else "it cannot be reached"
    return (RefusedError if refused else RemoteError)(f"cannot use the shared tier {url}: {cause}")


def _check_credentials(url: str) -> None:
    given = any(all(map(os.environ.get, names)) for names in _CREDENTIALS)
    if not given and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        raise RefusedError(
            f"there are no credentials for {url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_EC2_METADATA_DISABLED=false to use this cloud machine's own role"
        )
    for name in _IN_HEADERS:
        if not re.fullmatch("[!-~]*", os.environ.get(name, "")):
            raise RefusedError(f"{name} holds a space, a line break or a character beyond ASCII")


def _endpoint() -> str:
    name = next(filter(os.environ.get, _ENDPOINTS), None)
    if name and not _ENDPOINT.fullmatch(os.environ[name]):
        raise RefusedError(f"{name} must look like 'https://host:port'")
    return os.environ[name].rstrip("/") if name else ""
