"""Text ids, such as plane names. The plots work on integer codes, and display the text."""

import html

import pyarrow as pa
import pyarrow.compute as pc

Categories = dict[str, list[str]]
"""For each text column, the text of each code. It has the form of ``Hits.categories``."""

MAX_LABEL_LENGTH = 24


def encode_text_columns(table: pa.Table, categories: Categories) -> pa.Table:
    """Return ``table`` with codes in place of text. Text that ``categories`` lacks is appended to it."""
    for index, field in enumerate(table.schema):
        if (
            pa.types.is_integer(field.type)
            or pa.types.is_floating(field.type)
            or pa.types.is_boolean(field.type)
        ):
            continue
        column = table[index].cast(pa.large_string())
        texts = list(dict.fromkeys([*categories.get(field.name, []), *column.unique().to_pylist()]))
        categories[field.name] = texts
        table = table.set_column(index, field.name, pc.index_in(column, pa.array(texts, pa.large_string())))
    return table


def escape_label(text: str) -> str:
    """Return ``text``, shortened if necessary, in a form that Plotly does not interpret as markup."""
    return html.escape(text if len(text) <= MAX_LABEL_LENGTH else f"{text[:MAX_LABEL_LENGTH]}…", quote=False)
