"""Files in the encodings that people's programs save."""

import codecs
import io
import zipfile

import pytest

from atrpp_jax import InputError, read_table
from atrpp_jax.storage import read_users_text

# The states differ in their accents alone.
TABLE = "Ampel für 2 €\r\nstate;a;b\r\nré;RÉ;rè\r\nrè;rè;rê\r\nrê;rê;ré\r\n"


def workbook():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", TABLE)
    return data.getvalue()


READ = {
    "an editor": TABLE.encode(),
    "Excel's CSV UTF-8": codecs.BOM_UTF8 + TABLE.encode(),
    "Excel's CSV": TABLE.encode("windows-1252"),
    "Excel's Unicode text, or PowerShell's >": codecs.BOM_UTF16_LE + TABLE.encode("utf-16-le"),
    "Notepad's UTF-16 BE": codecs.BOM_UTF16_BE + TABLE.encode("utf-16-be"),
}
REFUSED = {
    "UTF-16 without its mark": TABLE.encode("utf-16-le"),
    "UTF-16 cut short": TABLE.encode("utf-16")[:-1],
    "UTF-8 after PowerShell's >>": TABLE.encode() + "x;x;x\r\n".encode("utf-16-le"),
    "a workbook": workbook(),
}


@pytest.mark.parametrize("saved_by", READ)
def test_a_table_reads_the_same_in_every_usual_encoding(tmp_path, saved_by):
    (path := tmp_path / "table.csv").write_bytes(READ[saved_by])
    assert read_users_text("task.table", str(path)) == TABLE
    assert read_table(path) == ((0, 1), (1, 2), (2, 0))


@pytest.mark.parametrize("kind", REFUSED)
def test_a_file_that_is_no_text_is_refused_with_the_cause(tmp_path, kind):
    (path := tmp_path / "table.csv").write_bytes(REFUSED[kind])
    with pytest.raises(InputError, match=r"task\.table=.*workbook.*UTF-16; save it as UTF-8"):
        read_table(path)


@pytest.mark.parametrize("data", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_has_no_table(tmp_path, data):
    (path := tmp_path / "table.csv").write_bytes(data)
    with pytest.raises(InputError, match=r"task\.table="):
        read_table(path)
