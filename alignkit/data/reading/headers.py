"""Find a table's header, and read the cells below it into rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.formats.columns import MAX_KNOWN_NAME, Row, is_blank, is_known, normal

#: A line's or row's number, and its cells.
Line = tuple[int, Sequence[Any]]

#: Rows at the top in which the header is looked for.
HEAD_ROWS = 12


def find_header(head: Sequence[Line], names: Collection[str]) -> tuple[int, int]:
    """The header's index among the first rows, and how many of its columns are known or among `names`.

    A title may stand above the header: a narrower row, or one without known names.
    """
    header_index = 0
    header_known = 0
    widest = 0
    for index, (_, cells) in enumerate(head):
        filled = [str(cell) for cell in cells if not is_blank(cell)]
        known = sum(is_known(cell) or normal(cell[:200]) in names for cell in filled)
        follows_a_title = len(filled) > widest or widest == 1
        is_first_row_of_names = header_known == 0 and known > 1 and known == len(filled)
        if known > header_known and (follows_a_title or is_first_row_of_names):
            header_index = index
            header_known = known
        widest = max(widest, len(filled))
    return header_index, header_known


def rows_below_header(
    lines: Iterator[Line],
    names: Collection[str],
    location: str,
    delimiter: str | None = None,
    warn: Callable[[str], None] | None = None,
) -> Iterator[tuple[int, Row]]:
    """Each line below the header, as its number and a row.

    Messages name a line by `location` and its number. With a `delimiter`, the table is a text file, in which every
    line must be as wide as the header. A repeated header becomes a row whose values are its column names, so that the
    source counts it as left out.
    """
    head = list(islice(lines, HEAD_ROWS))
    if not head:
        return
    header_index, _ = find_header(head, names)
    number, cells = head[header_index]
    header = _Header(cells, names, f"{location} {number}", warn)
    for number, cells in chain(head[header_index + 1 :], lines):
        origin = f"{location} {number}"
        if header.read_repetition(cells, origin):
            yield number, {name: name for name in header.columns}
            continue
        if delimiter is not None:
            header.require_width(cells, origin, delimiter)
        yield number, header.row(cells, origin)


class _Header:
    """The names of a table's columns. A later header may put the same columns in another order."""

    def __init__(
        self, cells: Sequence[Any], names: Collection[str], origin: str, warn: Callable[[str], None] | None
    ) -> None:
        #: The name at each position. It is empty for a column without a name.
        self._names = [str(cell).strip() for cell in cells]
        self.columns = [name for name in self._names if name]
        for name, count in Counter(self.columns).items():
            if count > 1:
                raise UserError(f"{origin}: two columns are named `{name}`. Rename one.")
        self._by_spelling = {normal(name): name for name in self.columns}
        self._known = {spelling for spelling in self._by_spelling if is_known(spelling) or spelling in names}
        self._longest_name = MAX_KNOWN_NAME + max(map(len, self.columns), default=0)
        self._warn = warn
        self._reported_positions: set[int] = set()

    def row(self, cells: Sequence[Any], origin: str) -> Row:
        """The cells by their columns' names. The first value in each column without a name gets a warning."""
        row: Row = dict.fromkeys(self.columns, "")
        for position, cell in enumerate(cells):
            if position < len(self._names) and self._names[position]:
                row[self._names[position]] = cell
            elif self._warn and not is_blank(cell) and position not in self._reported_positions:
                self._reported_positions.add(position)
                self._warn(
                    f"{origin}: column {position + 1} holds {cell!r:.40}, but has no name in the header, so it is "
                    "not read. If it matters, name it."
                )
        return row

    def require_width(self, cells: Sequence[str], origin: str, delimiter: str) -> None:
        """Refuse a line with filled cells past the header's end, or without a cell for a named column."""
        has_further_cells = any(cell.strip() for cell in cells[len(self._names) :])
        lacks_cells = any(self._names[len(cells) :])
        if has_further_cells or lacks_cells:
            raise UserError(
                f"{origin}: {len(cells)} cells, but the header has {len(self._names)}. The first line must name the "
                f"columns, {delimiter!r} must part the cells, and text with it needs double quotes."
            )

    def read_repetition(self, cells: Sequence[Any], origin: str) -> bool:
        """Whether the cells repeat the header, as where tables were joined. Their order then holds for later rows.

        A header with other columns is refused.
        """
        spellings = [self._spelling(cell) for cell in cells]
        filled = set(spellings) - {""}
        repeated = filled & self._by_spelling.keys()
        others = filled - repeated
        # Beside the names, a repeated header may hold a row number or the like.
        has_known_columns = len(self._known) > 1 and self._known <= repeated and len(repeated) >= len(others)
        has_only_names = len(filled) > 1 and all(map(is_known, others))
        if not (has_known_columns or has_only_names):
            return False

        positions = zip_longest(spellings, map(normal, self._names))
        is_reordered = any(spelling in repeated and spelling != before for spelling, before in positions)
        has_same_columns = not others and (has_known_columns or len(repeated) == len(self.columns))
        if any(map(is_known, others)) or (is_reordered and not has_same_columns):
            raise UserError(
                f"{origin}: this looks like a second header, with other columns than the first. Save each table in a "
                "file of its own. If it is a row of data, save the rows as JSONL."
            )
        if is_reordered:
            self._reorder(spellings)
            if self._warn:
                self._warn(f"{origin}: the header is repeated in another order. The rows below are read in that order.")
        return True

    def _reorder(self, spellings: Sequence[str]) -> None:
        """A blank cell keeps its position's earlier name, unless that name has moved."""
        names = []
        for position, spelling in enumerate(spellings):
            earlier = self._names[position] if position < len(self._names) else ""
            if spelling:
                names.append(self._by_spelling[spelling])
            elif normal(earlier) in spellings:
                names.append("")
            else:
                names.append(earlier)
        self._names = names

    def _spelling(self, cell: Any) -> str:
        text = str(cell).strip()
        if len(text) > self._longest_name:
            return text  # it is no name, and normalising every long text would be slow
        # Each joined file keeps its byte-order mark, behind which a quote is read as text.
        return normal(text.strip('\ufeff"'))
