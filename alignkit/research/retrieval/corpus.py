"""Find a corpus's files, and cut them into passages."""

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

MARKDOWN = (".md", ".markdown")
PLAIN = (".txt", ".rst", *MARKDOWN)
#: What is taken from a folder. Its other JSON files and tables are seldom documents.
FOUND = (*PLAIN, ".jsonl", ".jsonl.gz", ".ndjson")


@dataclass(frozen=True)
class Passage:
    #: From the folder that holds the index.
    file: str
    #: Of a row: its `id`, or else its line.
    place: str
    title: str
    text: str

    @property
    def source(self) -> str:
        return f"{self.file}, {self.place}" if self.place else self.file

    @property
    def titled(self) -> str:
        return f"{self.title}\n{self.text}" if self.title else self.text


def roots_of(name: str) -> list[Path]:
    """The folder, the file, or a glob's files."""
    path = Path(name).expanduser()
    if not (roots := [path] if name and path.is_dir() else matching_files(str(path))):
        raise UserError(f"{name}: no such file or folder. Check the path; to take its passages out, set remove=PATH.")
    return list(map(whole_path, roots))


def whole_path(name: str | Path) -> Path:
    """A linked file keeps its own name, which tells its format."""
    path = Path(name).expanduser()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def files_under(root: Path) -> list[Path]:
    if root.is_file():
        if not (root.name.lower().endswith(PLAIN) or suffix_of(root)):
            raise UserError(f"{root}: cannot tell the format from this name. Use one of {', '.join(PLAIN + SUFFIXES)}.")
        return [root]
    visible = [
        p
        for p in root.rglob("*")
        if (p.is_file() or p.is_symlink()) and not any(n[0] == "." for n in p.relative_to(root).parts)
    ]
    files = sorted(path for path in visible if path.is_file() and path.name.lower().endswith(FOUND))
    if others := sorted(set(visible) - set(files)):
        logger.warning(
            "%s: %d linked folders or files of other kinds are left out, such as %s.", root, len(others), others[0].name
        )
    return files


class Cutter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        from semantic_text_splitter import MarkdownSplitter, TextSplitter  # an extra

        self._counter = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._counter.no_truncation()
        self._counter.no_padding()
        self._plain = TextSplitter.from_huggingface_tokenizer(self._counter, size)
        self._markdown = MarkdownSplitter.from_huggingface_tokenizer(self._counter, size)

    def file(self, path: Path, name: str) -> Iterator[Passage]:
        if name != name.encode(errors="replace").decode():
            raise UserError(f"{name!a}: this file's name is not UTF-8. Rename it.")
        if not path.name.lower().endswith(PLAIN):
            yield from self.rows(((origin.removeprefix(f"{path}, "), row) for origin, row in read_file(path)), name)
            return
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8.")
        chunks = (self._markdown if path.name.lower().endswith(MARKDOWN) else self._plain).chunks(text)
        yield from (Passage(name, "", "", chunk) for chunk in self._readable(chunks))

    def rows(self, rows: Iterable[tuple[str, Row]], name: str) -> Iterator[Passage]:
        """Each has a `text`, and may have an `id` and a `title`."""
        for place, row in rows:
            try:
                if "text" not in row:
                    raise UserError(f"has the columns {', '.join(row)}, but needs `text`.")
                text, title, known_as = (
                    "" if row.get(key) is None else as_text(row[key], key) for key in ("text", "title", "id")
                )
            except UserError as error:
                raise UserError(f"{name}, {place}: {error}") from None
            chunks = self._readable(self._plain.chunks(text))
            yield from (Passage(name, f"id {known_as}" if known_as else place, title, chunk) for chunk in chunks)

    def _readable(self, chunks: list[str]) -> list[str]:
        return [chunk for chunk in chunks if self._counter.encode(chunk, add_special_tokens=False).ids]
