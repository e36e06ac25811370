"""One repository on the Hub: who may write to it, and an upload that is checked afterwards."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator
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
CURES = {
    401: "The Hub does not accept the token. Run `hf auth login`, or set HF_TOKEN.",
    403: "The token may not write there. Use one with write access to it, or name another repository.",
    429: "The Hub limits the rate of requests. Try again later.",
}


class Repository:
    def __init__(self, repo_id: str, private: bool, kind: Literal["model", "dataset"] = "model") -> None:
        self._id, self._private, self._kind, self._api = repo_id, private, kind, HfApi()
        #: What the Hub last said of it. A push never changes that.
        self.is_private = private
        if get_token() is None:
            raise UserError(
                f"{repo_id}: pushing needs a token with write access. Run `hf auth login`, or set HF_TOKEN."
            )

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{'datasets/' * (self._kind == 'dataset')}{self._id}"

    def check(self) -> None:
        """What can be known of write access without creating anything."""
        if self._retried(self._files) is not None:
            return self._retried(self._try_writing)
        account = self._retried(self._api.whoami)
        owners = [account["name"], *(organisation["name"] for organisation in account.get("orgs", ()))]
        reads_only = account.get("auth", {}).get("accessToken", {}).get("role") == "read"
        if reads_only or self._id.partition("/")[0].lower() not in map(str.lower, owners):
            raise UserError(f"{self._id}: {CURES[403]} It belongs to {account['name']}.")
        return None

    def claim(self) -> list[str]:
        """Create it if it is missing, and prove that it can be written to. Returns the names of its files."""
        self._retried(
            lambda: self._api.create_repo(self._id, private=self._private, repo_type=self._kind, exist_ok=True)
        )
        names = self._retried(self._files)
        self._retried(self._try_writing)
        return names or []

    def upload(self, parcel: UploadFiles, message: str) -> str:
        """One commit, which also removes an earlier upload's files: they would be loaded in this one's place."""
        is_ours = is_model_file if self._kind == "model" else DATA_FILES.__contains__
        stale = [name for name in self.claim() if is_ours(name) and name not in parcel]

        def commit() -> str:
            # An attempt uses its operations up. Large files that have arrived are not sent again.
            added = [CommitOperationAdd(name, content) for name, content in parcel.items()]
            removed = [CommitOperationDelete(name) for name in stale]
            return self._api.create_commit(
                self._id, [*added, *removed], commit_message=message, repo_type=self._kind
            ).oid

        revision = self._retried(commit)
        for name, content in parcel.items():
            if not self._retried(lambda: self._holds(name, content)):  # noqa: B023
                raise UserError(f"{self._id}: after the upload, {name} differs from the local file.")
        return revision

    def _files(self) -> list[str] | None:
        """None if there is no such repository."""
        try:
            info: Any = self._api.repo_info(self._id, repo_type=self._kind)
        except Exception as error:
            if getattr(_response(error), "status_code", None) == 404:
                return None
            raise
        if self._private and info.private is False:
            raise UserError(f"{self._id} is public. To publish there, pass --public or set hub.private=false.")
        if info.private and not self.is_private:
            logger.warning(
                "%s is private, and stays so: a push does not change who can see a repository. Make it public at "
                "%s/settings, or with: hf repos settings %s --repo-type %s --no-private",
                *(self._id, self.url, self._id, self._kind),
            )
            self.is_private = True
        return [file.rfilename for file in info.siblings or ()]

    def _try_writing(self) -> None:
        """The first request of an upload, which needs write access and changes nothing."""
        self._api.preupload_lfs_files(self._id, [CommitOperationAdd("README.md", b"alignkit")], repo_type=self._kind)

    def _holds(self, name: str, content: Path | bytes) -> bool:
        """A large file's ETag is its SHA-256. Other files are fetched back."""
        digest = _sha256(content)
        if self._api.get_hf_file_metadata(url=hf_hub_url(self._id, name, repo_type=self._kind)).etag == digest:
            return True
        with TemporaryDirectory() as folder:
            fetched = self._api.hf_hub_download(self._id, name, repo_type=self._kind, local_dir=folder)
            return _sha256(Path(fetched)) == digest

    def _retried(self, request: Callable[[], T]) -> T:
        waits = iter(WAITS)
        while True:
            try:
                return request()
            except UserError:
                raise
            except Exception as error:  # the client raises unrelated types, and wraps them in others
                response, reason = _response(error), _reason(error)
                status = getattr(response, "status_code", None)
                passing = status in (408, 429) or status >= 500 if status else not isinstance(error, ValueError)
                if not passing or (wait := next(waits, None)) is None:
                    cure = CURES.get(status or 0, "Try again later." if passing else "")
                    raise UserError(f"{self._id}: {reason}. {cure}".strip()) from None
                asked = response.headers.get("Retry-After", "") if status else ""
                wait = min(int(asked), LONGEST_WAIT) if asked.isdigit() else wait
                logger.warning("%s: %s. Trying again in %d seconds.", self._id, reason, wait)
                time.sleep(wait)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: Exception) -> Any:
    return next((r for cause in _causes(error) if (r := getattr(cause, "response", None)) is not None), None)


def _reason(error: Exception) -> str:
    """Without the request's URL, which may be signed."""
    if (response := _response(error)) is None:
        text = str(error) if isinstance(error, ValueError) else f"the connection failed ({first_line(error)})"
    else:
        said = next(filter(None, (getattr(cause, "server_message", None) for cause in _causes(error))), None)
        text = f"the Hub answered {response.status_code}" + (f" ({said})" if said else "")
    return " ".join(text.replace(get_token() or "\0", "...").split())


def _sha256(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
