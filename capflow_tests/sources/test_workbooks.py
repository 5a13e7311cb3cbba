import io
import zipfile

import openpyxl
import pytest

from capflow_tests.sources.samples import CAPTIONS, TABLE, captions_in, codes, column, workbook


def edited(content, *changes):
    file, original = io.BytesIO(), zipfile.ZipFile(io.BytesIO(content))
    with zipfile.ZipFile(file, "w") as archive:
        for name in original.namelist():
            data = original.read(name)
            for old, new in changes:
                data = data.replace(old, new)
            archive.writestr(name, data)
    return file.getvalue()


def with_result(content, result):
    return edited(content, *((empty, b"<v>%b</v>" % result) for empty in (b"<v></v>", b"<v />", b"<v/>")))


@pytest.mark.parametrize("row", [("a.jpg", "=D2", "val"), ("a.jpg", "A cat", "=D2")])
@pytest.mark.parametrize("result", [b"", b"0"])
def test_formulas_without_results_are_refused_where_they_matter(read, row, result):
    content = with_result(workbook([("image", "caption", "split"), ("b.jpg", "A dog", "val"), row]), result)
    reading = read(content)
    assert (reading.table, [(f.code, f.line) for f in reading.findings]) == (None, [("formula-without-result", 3)])


def test_a_formula_in_another_column_is_blank_or_its_result(read):
    content = workbook([("image", "caption", "length"), ("a.jpg", "A cat", "=LEN(B2)")])
    assert codes(read(content), "warning") == ["formula-without-result"]
    calculated = read(with_result(content, b"5"))
    assert (column(calculated, "field:length"), calculated.findings) == ([5], [])


def test_the_visible_sheet_comes_before_a_hidden_one(read):
    book, file = openpyxl.load_workbook(io.BytesIO(workbook([TABLE[0], ("old.jpg", "Old")], TABLE))), io.BytesIO()
    book.active = 1
    book.worksheets[0].sheet_state = "hidden"
    book.save(file)
    reading = read(file.getvalue())
    assert (captions_in(reading), codes(reading)) == (CAPTIONS, ["unread-sheet"])


def test_escaped_control_characters_are_decoded(read):
    reading = read(workbook([TABLE[0], ("a_x0041_.jpg", "A cat_x000B_sits_x000D_\nhere")]))
    assert captions_in(reading) == {"a_x0041_.jpg": ["A cat\vsits\nhere"]}


def test_a_strict_workbook_is_named(read):
    namespaces = b"schemas.openxmlformats.org/spreadsheetml/2006/main", b"purl.oclc.org/ooxml/spreadsheetml/main"
    assert "Strict Open XML" in read(edited(workbook(TABLE), namespaces)).findings[0].message
