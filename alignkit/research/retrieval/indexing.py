"""`alignkit index`: bring an index up to date with a corpus. Only new text is embedded."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from alignkit.config.fields import IN_MEMORY
from alignkit.config.schema import Model
from alignkit.core.errors import UserError, require
from alignkit.core.files import locked
from alignkit.distributed.context import default_device
from alignkit.engine.progress_bar import counted
from alignkit.models.embedder import Embedder
from alignkit.models.kinds import kind_of
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource, locate
from alignkit.research.retrieval.corpus import Cutter, Passage, files_under, roots_of, whole_path
from alignkit.research.retrieval.index import DATA, RECORD, Embedded, Index, write_index
from alignkit.research.retrieval.options import Indexing, IndexLayout

#: Passages that are sorted and batched together.
WINDOW = 256


def update_index(names: Sequence[str], rows: Iterable[Any] | None, options: Indexing, out: Path) -> dict[str, Any]:
    """What lies under the named files and folders is mirrored. The rest of the index stays."""
    require("faiss", "retrieval", "An index")
    require("semantic_text_splitter", "retrieval", "An index")
    roots = [root for name in names for root in roots_of(name)]
    if not (out / RECORD).is_file() and (out.is_file() or set(out.glob("[!.]*")) - set(out.glob(DATA))):
        raise UserError(f"{out} holds files that are not an index. Choose another folder.")
    with locked(out):
        old = Index(out) if (out / RECORD).is_file() else None
        layout, (files, encoder) = _layout(options, old), _encoder(options, old, out)
        embedder = Embedder(files, Loader(Model(name="-"), default_device()), layout.pooling)
        if embedder.limit and layout.passage_tokens > (
            room := embedder.limit - len(embedder.tokenizer("")["input_ids"])
        ):
            raise UserError(f"passage_tokens: {files} reads {room} tokens of text. Set it to that or less.")
        before = [old.passage(number) for number in range(len(old))] if old is not None else []
        passages = _kept(old, before, roots, options.remove, rows is not None) if old is not None else []
        # A file that was once named by itself stays while it exists, though its folder would not yield it.
        earlier = [old.located(name) for name in {passage.file for passage in before}] if old is not None else []
        gone = [whole_path(name) for name in options.remove]
        roots += sorted(p for p in earlier if p.is_file() and _under(p, roots))
        passages += _cut(Cutter(embedder.tokenizer, layout.passage_tokens), roots, gone, rows, out)
        if not passages:
            raise UserError(f"{', '.join(names) or 'The corpus'} leaves no text to index. Name text, Markdown or rows.")
        passages.sort(key=lambda passage: passage.file)

        def text(passage: Passage) -> str:
            return passage.titled if layout.unit == "passage" else passage.text

        texts, numbers = dict.fromkeys(map(text, passages)), {text(p): number for number, p in enumerate(before)}
        new = _embedded(embedder, layout, [own for own in texts if own not in numbers])
        known = new | {own: old.embedded(numbers[own]) for own in texts if old is not None and own in numbers}
        write_index(out, layout, encoder, passages, [known[text(passage)] for passage in passages])
    counts = {"files": len({passage.file for passage in passages}), "passages": len(passages), "embedded": len(new)}
    return {"output_dir": str(out), "encoder": encoder["name"], **counts, "removed": len(numbers.keys() - texts.keys())}


def _layout(options: Indexing, old: Index | None) -> IndexLayout:
    asked = IndexLayout(**options.model_dump(include=set(IndexLayout.model_fields)))
    if old is None:
        return asked
    for key in sorted(options.model_fields_set & set(IndexLayout.model_fields)):
        if getattr(asked, key) != (own := getattr(old.layout, key)):
            raise UserError(f"{key}: {old.folder} was built with {own}. Remove the key, or choose a new folder.")
    return old.layout


def _encoder(options: Indexing, old: Index | None, out: Path) -> tuple[ModelSource, dict[str, Any]]:
    """Its files, and the record by which the index finds it again."""
    if old is not None and ("encoder" not in options.model_fields_set or options.encoder == old.encoder_name):
        name, files = old.encoder_name, old.encoder(options.trust_remote_code)
    else:
        name, files = options.encoder, locate(options.encoder, trust_remote_code=options.trust_remote_code)
    if not kind_of(files).embeds or files.config.is_encoder_decoder:
        raise UserError(f"encoder: {files} is not made to embed text. Name a sentence encoder, or a run of `npm`.")
    if old is not None:
        old.require_encoder(files.fingerprint, name)
    folder = Path(str(files))
    on_hub = folder.name if folder.parent.name == "snapshots" and not Path(name).exists() else None
    commit = on_hub if files.adapter else files.commit
    return files, {
        "name": name if commit else _name_of(folder, out),
        "commit": commit,
        "fingerprint": files.fingerprint,
    }


def _kept(old: Index, passages: list[Passage], roots: list[Path], removed: list[str], has_rows: bool) -> list[Passage]:
    paths = {name: old.located(name) for name in {passage.file for passage in passages} - {IN_MEMORY}}
    gone = list(map(whole_path, removed))
    for name, root in zip(removed, gone, strict=True):
        if not any(path.is_relative_to(root) for path in paths.values()):
            raise UserError(f"remove: {old.folder} has no passage from {name}. Check the path.")
    names = {name: _name_of(p, old.folder) for name, p in paths.items() if not _under(p, [*roots, *gone])}
    names |= {} if has_rows else {IN_MEMORY: IN_MEMORY}
    return [replace(passage, file=names[passage.file]) for passage in passages if passage.file in names]


def _cut(cutter: Cutter, roots: list[Path], gone: list[Path], rows: Iterable[Any] | None, out: Path) -> list[Passage]:
    paths = dict.fromkeys(path for root in roots for path in files_under(root) if not _under(path, gone))
    passages = [passage for path in paths for passage in cutter.file(path, _name_of(path, out))]
    given = (row if isinstance(row, Mapping) else {"text": row} for row in rows or ())
    passages += cutter.rows(((f"row {i}", dict(row)) for i, row in enumerate(given, start=1)), IN_MEMORY)
    if (roots or rows is not None) and not (passages or gone):
        raise UserError(f"{', '.join(map(str, roots)) or 'The corpus'} has no text. Name text, Markdown or rows.")
    return passages


def _embedded(embedder: Embedder, layout: IndexLayout, texts: list[str]) -> dict[str, Embedded]:
    embedded: list[Embedded] = []
    for window in counted((texts[i : i + WINDOW] for i in range(0, len(texts), WINDOW)), len(texts)):
        if layout.unit == "token":
            embedded += embedder.by_token(window)
        else:
            embedded += [(vector[None], [[0, len(t)]]) for vector, t in zip(embedder(window), window, strict=True)]
    return dict(zip(texts, embedded, strict=True))


def _under(path: Path, roots: Iterable[Path]) -> bool:
    return not {path, *path.parents}.isdisjoint(roots)


def _name_of(path: Path, out: Path) -> str:
    return Path(os.path.relpath(path, out.resolve().parent)).as_posix()
