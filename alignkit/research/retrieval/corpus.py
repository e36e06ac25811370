"""Find a corpus's files, and split them into passages."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from alignkit.config.locations import matching_files
from alignkit.core.errors import UserError
from alignkit.data.formats.values import as_text
from alignkit.data.reading.files import SUFFIXES, Row, read_file, suffix_of

logger = logging.getLogger(__name__)

MARKDOWN_SUFFIXES = (".md", ".markdown")
TEXT_SUFFIXES = (".txt", ".rst", *MARKDOWN_SUFFIXES)
#: The files that are taken from a folder. Its other JSON files and tables are seldom documents.
FOLDER_SUFFIXES = (*TEXT_SUFFIXES, ".jsonl", ".jsonl.gz", ".ndjson")


@dataclass(frozen=True)
class Passage:
    """A piece of a document, which is retrieved as a whole. Its fields are columns of `passages.parquet`."""

    #: The path of its file, relative to the folder that holds the index.
    file: str
    #: For a passage of a row, the row's `id`, or else its line. For a text file it is empty.
    place: str
    title: str
    text: str

    @property
    def source(self) -> str:
        """Where it comes from, as an output row names it."""
        return f"{self.file}, {self.place}" if self.place else self.file

    @property
    def titled(self) -> str:
        """Its text under its title, as it is embedded and put into a prompt."""
        return f"{self.title}\n{self.text}" if self.title else self.text


def roots_of(name: str) -> list[Path]:
    """The absolute paths that a name stands for: a folder, a file, or a glob's files."""
    path = Path(name).expanduser()
    roots = [path] if name and path.is_dir() else matching_files(str(path))
    if not roots:
        raise UserError(f"{name}: no such file or folder. Check the path; to take its passages out, set remove=PATH.")
    return [absolute_path(root) for root in roots]


def absolute_path(name: str | Path) -> Path:
    """Resolve a path. A linked file keeps its own name, which tells its format."""
    path = Path(name).expanduser()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def files_under(root: Path) -> list[Path]:
    """The files to index: `root` itself if it is a file, or else the documents beneath it that are not hidden."""
    if root.is_file():
        if not (_has_suffix(root, TEXT_SUFFIXES) or suffix_of(root)):
            suffixes = ", ".join(TEXT_SUFFIXES + SUFFIXES)
            raise UserError(f"{root}: cannot tell the format from this name. Use one of {suffixes}.")
        return [root]

    documents = []
    skipped = []
    for path in sorted(root.rglob("*")):
        if any(part.startswith(".") for part in path.relative_to(root).parts):
            continue
        if path.is_file() and _has_suffix(path, FOLDER_SUFFIXES):
            documents.append(path)
        elif path.is_file() or path.is_symlink():
            skipped.append(path)
    if skipped:
        message = "%s: %d linked folders or files of other kinds are left out, such as %s."
        logger.warning(message, root, len(skipped), skipped[0].name)
    return documents


class PassageSplitter:
    """Splits documents into passages of at most `max_tokens`, at headings, paragraphs, sentences or words."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_tokens: int) -> None:
        from semantic_text_splitter import MarkdownSplitter, TextSplitter  # an extra

        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._text_splitter = TextSplitter.from_huggingface_tokenizer(self._tokenizer, max_tokens)
        self._markdown_splitter = MarkdownSplitter.from_huggingface_tokenizer(self._tokenizer, max_tokens)

    def split_file(self, path: Path, name: str) -> Iterator[Passage]:
        """The passages of a text file or a file of rows, which the index knows as `name`."""
        if name != name.encode(errors="replace").decode():
            raise UserError(f"{name!a}: this file's name is not UTF-8. Rename it.")
        if not _has_suffix(path, TEXT_SUFFIXES):
            rows = ((origin.removeprefix(f"{path}, "), row) for origin, row in read_file(path))
            yield from self.split_rows(rows, name)
            return
        splitter = self._markdown_splitter if _has_suffix(path, MARKDOWN_SUFFIXES) else self._text_splitter
        for chunk in self._with_tokens(splitter.chunks(_read_text(path))):
            yield Passage(file=name, place="", title="", text=chunk)

    def split_rows(self, rows: Iterable[tuple[str, Row]], name: str) -> Iterator[Passage]:
        """The passages of rows, each given with its origin. A row has a `text`, and may have an `id` and a `title`."""
        for origin, row in rows:
            try:
                if "text" not in row:
                    raise UserError(f"has the columns {', '.join(row)}, but needs `text`.")
                text = _column_text(row, "text")
                title = _column_text(row, "title")
                row_id = _column_text(row, "id")
            except UserError as error:
                raise UserError(f"{name}, {origin}: {error}") from None
            for chunk in self._with_tokens(self._text_splitter.chunks(text)):
                yield Passage(file=name, place=f"id {row_id}" if row_id else origin, title=title, text=chunk)

    def _with_tokens(self, chunks: list[str]) -> list[str]:
        """Drop the chunks of which the tokenizer makes no token."""
        return [chunk for chunk in chunks if self._tokenizer.encode(chunk, add_special_tokens=False).ids]


def _has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def _column_text(row: Row, column: str) -> str:
    return "" if row.get(column) is None else as_text(row[column], column)


def _read_text(path: Path) -> str:
    not_utf8 = UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise not_utf8 from None
    if "\0" in text:  # UTF-16 without a byte order mark decodes to this
        raise not_utf8
    return text
