"""`alignkit index`: bring an index up to date with a corpus. Only new text is embedded."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from alignkit.config.fields import IN_MEMORY
from alignkit.config.model import Model
from alignkit.core.errors import UserError, require
from alignkit.core.files import locked
from alignkit.distributed.context import default_device
from alignkit.engine.progress_bar import counted
from alignkit.models.embedder import Embedder
from alignkit.models.kinds import kind_of
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource, locate
from alignkit.research.retrieval.corpus import (
    Passage,
    PassageSplitter,
    absolute_path,
    files_under,
    roots_of,
)
from alignkit.research.retrieval.index import DATA_FOLDERS, RECORD_FILE, Embedded, Index, write_index
from alignkit.research.retrieval.options import Indexing, IndexLayout

#: The number of passages that are sorted by length and batched together.
WINDOW = 256


def update_index(names: Sequence[str], rows: Iterable[Any] | None, options: Indexing, out: Path) -> dict[str, Any]:
    """Build or update the index in `out`, and return a summary of what it holds and what changed.

    Afterwards the index mirrors what lies under the files and folders in `names`. Given `rows` replace any rows that
    were given in memory before. The rest of the index stays.
    """
    require("faiss", "retrieval", "An index")
    require("semantic_text_splitter", "retrieval", "An index")
    roots = []
    for name in names:
        roots += roots_of(name)
    removed_roots = [absolute_path(name) for name in options.remove]
    _require_index_or_empty(out)

    with locked(out):
        old = Index(out) if (out / RECORD_FILE).is_file() else None
        layout = _layout(options, old)
        source, encoder_record = _encoder(options, old, out)
        embedder = _load_embedder(source, layout)

        old_passages = []
        passages = []
        if old is not None:
            old_passages = [old.passage(passage_id) for passage_id in range(len(old))]
            passages = _kept_passages(old, old_passages, roots, options.remove, replaces_rows=rows is not None)
            # A file that was once named by itself stays while it exists, though its folder would not yield it.
            old_paths = {old.path_of(name) for name in {passage.file for passage in old_passages}}
            roots += sorted(path for path in old_paths if path.is_file() and _is_under(path, roots))
        splitter = PassageSplitter(embedder.tokenizer, layout.passage_tokens)
        passages += _split_corpus(splitter, roots, removed_roots, rows, out)
        if not passages:
            raise UserError(f"{', '.join(names) or 'The corpus'} leaves no text to index. Name text, Markdown or rows.")
        passages.sort(key=lambda passage: passage.file)

        texts = [_embedded_text(passage, layout) for passage in passages]
        old_ids = {_embedded_text(passage, layout): passage_id for passage_id, passage in enumerate(old_passages)}
        new_texts = [text for text in dict.fromkeys(texts) if text not in old_ids]
        embedded = _embed(embedder, layout, new_texts)
        if old is not None:
            for text in old_ids.keys() & texts:
                embedded[text] = old.embedded(old_ids[text])
        write_index(out, layout, encoder_record, passages, [embedded[text] for text in texts])

    return {
        "output_dir": str(out),
        "encoder": encoder_record["name"],
        "files": len({passage.file for passage in passages}),
        "passages": len(passages),
        "embedded": len(new_texts),
        "removed": len(old_ids.keys() - texts),
    }


def _require_index_or_empty(out: Path) -> None:
    if (out / RECORD_FILE).is_file():
        return
    # An interrupted first build leaves a folder of data without a record.
    other_files = set(out.glob("[!.]*")) - set(out.glob(DATA_FOLDERS))
    if out.is_file() or other_files:
        raise UserError(f"{out} holds files that are not an index. Choose another folder.")


def _layout(options: Indexing, old: Index | None) -> IndexLayout:
    """The layout of the index. One that exists keeps its own, and refuses options that contradict it."""
    layout_keys = set(IndexLayout.model_fields)
    if old is None:
        return IndexLayout(**options.model_dump(include=layout_keys))
    for key in sorted(options.model_fields_set & layout_keys):
        built_with = getattr(old.layout, key)
        if getattr(options, key) != built_with:
            raise UserError(f"{key}: {old.folder} was built with {built_with}. Remove the key, or choose a new folder.")
    return old.layout


def _encoder(options: Indexing, old: Index | None, out: Path) -> tuple[ModelSource, dict[str, Any]]:
    """The encoder, and the record by which the index finds it again."""
    if old is not None and ("encoder" not in options.model_fields_set or options.encoder == old.encoder_name):
        name = old.encoder_name
        source = old.encoder(options.trust_remote_code)
    else:
        name = options.encoder
        source = locate(name, trust_remote_code=options.trust_remote_code)
    if not kind_of(source).embeds or source.config.is_encoder_decoder:
        raise UserError(f"encoder: {source} is not made to embed text. Name a sentence encoder, or a run of `npm`.")
    if old is not None:
        old.require_encoder(source.fingerprint, name)

    folder = Path(str(source))
    commit = source.commit
    if source.adapter:
        # That commit is the base model's. An adapter from the Hub has its own as the name of its folder in the cache.
        is_from_hub = folder.parent.name == "snapshots" and not Path(name).exists()
        commit = folder.name if is_from_hub else None
    if not commit:
        name = _stored_name(folder, out)
    return source, {"name": name, "commit": commit, "fingerprint": source.fingerprint}


def _load_embedder(source: ModelSource, layout: IndexLayout) -> Embedder:
    embedder = Embedder(source, Loader(Model(name="-"), default_device()), layout.pooling)
    if embedder.limit:
        num_special_tokens = len(embedder.tokenizer("")["input_ids"])
        token_limit = embedder.limit - num_special_tokens
        if layout.passage_tokens > token_limit:
            raise UserError(f"passage_tokens: {source} reads {token_limit} tokens of text. Set it to that or less.")
    return embedder


def _kept_passages(
    old: Index, passages: list[Passage], roots: list[Path], removed_names: list[str], replaces_rows: bool
) -> list[Passage]:
    """The old passages that this update does not touch, with their files named from where the index now lies."""
    file_names = {passage.file for passage in passages} - {IN_MEMORY}
    paths = {name: old.path_of(name) for name in file_names}
    touched_roots = list(roots)
    for name in removed_names:
        root = absolute_path(name)
        if not any(path.is_relative_to(root) for path in paths.values()):
            raise UserError(f"remove: {old.folder} has no passage from {name}. Check the path.")
        touched_roots.append(root)

    new_names = {}
    for name, path in paths.items():
        if not _is_under(path, touched_roots):
            new_names[name] = _stored_name(path, old.folder)
    if not replaces_rows:
        new_names[IN_MEMORY] = IN_MEMORY
    return [replace(passage, file=new_names[passage.file]) for passage in passages if passage.file in new_names]


def _split_corpus(
    splitter: PassageSplitter, roots: list[Path], removed_roots: list[Path], rows: Iterable[Any] | None, out: Path
) -> list[Passage]:
    """The passages of the files under `roots`, and of the rows that were given in memory."""
    paths = []
    for root in roots:
        paths += files_under(root)
    passages: list[Passage] = []
    for path in dict.fromkeys(paths):
        if not _is_under(path, removed_roots):
            passages += splitter.split_file(path, _stored_name(path, out))
    for number, row in enumerate(rows or (), start=1):
        columns = dict(row) if isinstance(row, Mapping) else {"text": row}
        passages += splitter.split_rows([(f"row {number}", columns)], IN_MEMORY)

    has_corpus = bool(roots) or rows is not None
    if has_corpus and not passages and not removed_roots:
        raise UserError(f"{', '.join(map(str, roots)) or 'The corpus'} has no text. Name text, Markdown or rows.")
    return passages


def _embedded_text(passage: Passage, layout: IndexLayout) -> str:
    return passage.titled if layout.unit == "passage" else passage.text


def _embed(embedder: Embedder, layout: IndexLayout, texts: list[str]) -> dict[str, Embedded]:
    embedded: list[Embedded] = []
    windows = (texts[start : start + WINDOW] for start in range(0, len(texts), WINDOW))
    for window in counted(windows, len(texts)):
        if layout.unit == "token":
            embedded += embedder.by_token(window)
        else:
            for vector, text in zip(embedder(window), window, strict=True):
                embedded.append((vector[None], [[0, len(text)]]))
    return dict(zip(texts, embedded, strict=True))


def _is_under(path: Path, roots: Iterable[Path]) -> bool:
    return not {path, *path.parents}.isdisjoint(roots)


def _stored_name(path: Path, out: Path) -> str:
    """A path as the index in `out` stores it: relative to the folder that holds the index."""
    return Path(os.path.relpath(path, out.resolve().parent)).as_posix()
