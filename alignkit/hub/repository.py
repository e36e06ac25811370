"""One repository on the Hub: who may write to it, and an upload that is checked afterwards."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token, hf_hub_url

from alignkit.core.errors import UserError, first_line
from alignkit.hub.upload_files import DATA_FILES, UploadFiles, is_model_file

logger = logging.getLogger(__name__)
T = TypeVar("T")

#: Seconds before each further attempt, unless the Hub names its own.
WAITS = (2, 8, 30)
LONGEST_WAIT = 300
ADVICE_BY_STATUS = {
    401: "The Hub does not accept the token. Run `hf auth login`, or set HF_TOKEN.",
    403: "The token may not write there. Use one with write access to it, or name another repository.",
    429: "The Hub limits the rate of requests. Try again later.",
}


class Repository:
    """A model or dataset repository on the Hub. Its requests are retried, and their failures become `UserError`."""

    def __init__(self, repo_id: str, private: bool, kind: Literal["model", "dataset"] = "model") -> None:
        self._id = repo_id
        self._private = private
        self._repo_type = kind
        self._api = HfApi()
        #: Whether the repository is private, as far as the Hub has said. A push never changes that.
        self.is_private = private
        if get_token() is None:
            raise UserError(
                f"{repo_id}: pushing needs a token with write access. Run `hf auth login`, or set HF_TOKEN."
            )

    @property
    def url(self) -> str:
        """The address of the repository's page."""
        prefix = "datasets/" if self._repo_type == "dataset" else ""
        return f"{self._api.endpoint}/{prefix}{self._id}"

    def check(self) -> None:
        """Check write access as far as that is possible without creating the repository."""
        exists = self._retried(self._file_names) is not None
        if exists:
            self._retried(self._try_writing)
            return

        account = self._retried(self._api.whoami)
        owners = {account["name"].lower()}
        for organisation in account.get("orgs", ()):
            owners.add(organisation["name"].lower())
        owner = self._id.partition("/")[0].lower()
        token_role = account.get("auth", {}).get("accessToken", {}).get("role")
        if token_role == "read" or owner not in owners:
            raise UserError(f"{self._id}: {ADVICE_BY_STATUS[403]} It belongs to {account['name']}.")

    def claim(self) -> list[str]:
        """Create the repository if it is missing, test write access, and return the names of its files."""
        self._retried(
            lambda: self._api.create_repo(self._id, private=self._private, repo_type=self._repo_type, exist_ok=True)
        )
        names = self._retried(self._file_names)
        self._retried(self._try_writing)
        return names or []

    def upload(self, files: UploadFiles, message: str) -> str:
        """Upload `files` in one commit, verify them, and return the commit's hash.

        The commit also deletes the files of an earlier upload, which would otherwise be loaded instead of the new ones.
        """
        stale = [name for name in self.claim() if self._is_uploaded_by_us(name) and name not in files]

        def commit() -> str:
            # An attempt uses its operations up. Large files that have arrived are not sent again.
            added = [CommitOperationAdd(name, content) for name, content in files.items()]
            removed = [CommitOperationDelete(name) for name in stale]
            info = self._api.create_commit(
                self._id, [*added, *removed], commit_message=message, repo_type=self._repo_type
            )
            return info.oid

        revision = self._retried(commit)
        for name, content in files.items():
            if not self._retried(partial(self._holds, name, content)):
                raise UserError(f"{self._id}: after the upload, {name} differs from the local file.")
        return revision

    def _is_uploaded_by_us(self, name: str) -> bool:
        if self._repo_type == "model":
            return is_model_file(name)
        return name in DATA_FILES

    def _file_names(self) -> list[str] | None:
        """Return the names of the repository's files, or None if it does not exist. Also check its visibility."""
        try:
            info: Any = self._api.repo_info(self._id, repo_type=self._repo_type)
        except Exception as error:
            if _status(error) == 404:
                return None
            raise
        if self._private and info.private is False:
            raise UserError(f"{self._id} is public. To publish there, pass --public or set hub.private=false.")
        if info.private and not self.is_private:
            logger.warning(
                "%s is private, and stays so: a push does not change who can see a repository. Make it public at "
                "%s/settings, or with: hf repos settings %s --repo-type %s --no-private",
                self._id,
                self.url,
                self._id,
                self._repo_type,
            )
            self.is_private = True
        return [file.rfilename for file in info.siblings or ()]

    def _try_writing(self) -> None:
        """Send the first request of an upload, which needs write access and changes nothing."""
        self._api.preupload_lfs_files(
            self._id, [CommitOperationAdd("README.md", b"alignkit")], repo_type=self._repo_type
        )

    def _holds(self, name: str, content: Path | bytes) -> bool:
        """Whether the repository's file `name` equals `content`."""
        digest = _sha256(content)
        metadata = self._api.get_hf_file_metadata(url=hf_hub_url(self._id, name, repo_type=self._repo_type))
        if metadata.etag == digest:  # a large file's ETag is its SHA-256, and other files are fetched back
            return True
        with TemporaryDirectory() as folder:
            fetched = self._api.hf_hub_download(self._id, name, repo_type=self._repo_type, local_dir=folder)
            return _sha256(Path(fetched)) == digest

    def _retried(self, request: Callable[[], T]) -> T:
        """Make a request, and repeat it after each of `WAITS` if it fails in a way that may pass."""
        waits = iter(WAITS)
        while True:
            try:
                return request()
            except UserError:
                raise
            except Exception as error:  # the client raises unrelated types, and wraps them in others
                reason = _reason(error)
                default_wait = next(waits, None)
                if default_wait is None or not _is_transient(error):
                    raise UserError(f"{self._id}: {reason}. {_advice(error)}".strip()) from None
                wait = _seconds_to_wait(error, default_wait)
                logger.warning("%s: %s. Trying again in %d seconds.", self._id, reason, wait)
                time.sleep(wait)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: Exception) -> Any:
    """Return the HTTP response behind an error, or None if the Hub did not respond."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if response is not None:
            return response
    return None


def _status(error: Exception) -> int | None:
    return getattr(_response(error), "status_code", None)


def _is_transient(error: Exception) -> bool:
    """Whether another attempt may succeed: after a timeout, a rate limit, a server error or a lost connection."""
    status = _status(error)
    if not status:
        return not isinstance(error, ValueError)
    return status in (408, 429) or status >= 500


def _advice(error: Exception) -> str:
    status = _status(error)
    if status in ADVICE_BY_STATUS:
        return ADVICE_BY_STATUS[status]
    return "Try again later." if _is_transient(error) else ""


def _seconds_to_wait(error: Exception, default: int) -> int:
    """Return the wait that the Hub asks for, up to `LONGEST_WAIT`, or else `default`."""
    if not _status(error):
        return default
    retry_after = _response(error).headers.get("Retry-After", "")
    if retry_after.isdigit():
        return min(int(retry_after), LONGEST_WAIT)
    return default


def _server_message(error: Exception) -> str | None:
    for cause in _causes(error):
        message = getattr(cause, "server_message", None)
        if message:
            return str(message)
    return None


def _reason(error: Exception) -> str:
    """Describe a failed request in one line, without the token and without the URL, which may be signed."""
    response = _response(error)
    if response is not None:
        text = f"the Hub answered {response.status_code}"
        server_message = _server_message(error)
        if server_message:
            text += f" ({server_message})"
    elif isinstance(error, ValueError):
        text = str(error)
    else:
        text = f"the connection failed ({first_line(error)})"

    token = get_token()
    if token:
        text = text.replace(token, "...")
    return " ".join(text.split())


def _sha256(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
