"""A table of labels reads the same however it was saved."""

import pytest
from collections_support import FILES, taken, under

from tcm_ray import TcmError

IMAGES = under("images", {f"{i:04d}.png": FILES[i] for i in range(4)})
EXPECTED = list(enumerate(["bébé", "bébé", "chat, noir", "chat, noir"]))
CSV = 'file_name,label\n0002.png,"chat, noir"\n0000.png,bébé\n0001.png,bébé\n0003.png,"chat, noir"\n'


def delimited(mark):
    return CSV.replace(", ", "?").replace(",", mark).replace("?", ", ")


SAVED = {
    "plain": CSV.encode(),
    "Excel's UTF-8": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel in Europe": delimited(";").replace('"', "").encode("cp1252"),
    "Excel's Unicode text": delimited("\t").encode("utf-16"),
    "an old Mac's lines": CSV.replace("\n", "\r").encode(),
    "a hint and a title": ("sep=;\nMy pets;\nExported;2027\n;\n" + delimited(";") + ";\nTotal;4\n").encode(),
    "typed loosely": CSV.replace("file_name,label", "File Name , Class").replace("png,", "png , ").encode(),
    "row numbers": "".join(f"{i - 1 if i else ''},{line},\n" for i, line in enumerate(CSV.splitlines())).encode(),
    "no header": CSV.partition("\n")[2].encode(),
    "ids without their zeros": CSV.replace(".png", "").replace("000", "").replace("file_name", "id").encode(),
    "Windows paths": CSV.replace("000", "C:\\pets\\images\\000").replace(".png", ".PNG").encode(),
    "another name for the column": CSV.replace("label", "animal").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_table(name, tmp_path):
    assert taken(tmp_path, IMAGES | {"labels.csv": SAVED[name]}) == EXPECTED


def table(header, *columns):
    return "\n".join(
        [header, *(";".join(map(str, (f"000{i}.png", *row))) for i, row in enumerate(zip(*columns, strict=True)))]
    ).encode()


def test_numbers_are_classes_in_their_order(tmp_path):
    files = IMAGES | {"metadata.csv": table("file;label", ["10", "2,0", "2.00", "1.0E+01"])}
    assert taken(tmp_path, files) == list(enumerate(["10", "2", "2", "10"]))


def test_jsonl_and_captions(tmp_path):
    rows = "".join(f'{{"file_name": "000{i}.png", "text": "a pet", "label": {i // 2}}}\n' for i in range(4))
    assert taken(tmp_path / "a", IMAGES | {"images/metadata.jsonl": rows.encode()}) == list(enumerate("0011"))
    captions = IMAGES | {"train.csv": table("file_name;text", "abcd")}
    assert taken(tmp_path / "b", captions) == [(i, None) for i in range(4)]


def test_tables_give_splits(tmp_path):
    column = IMAGES | {"all.csv": table("file;label;split", "abab", ["train", "Train", "test", "val"])}
    assert taken(tmp_path / "a", column) == [(0, "a"), (1, "b")]
    assert taken(tmp_path / "b", column, split="test", labels=False) == [(2, None)]
    two = IMAGES | {"train.csv": table("file;label", "ab"), "test.csv": b"file,label\n0002.png,a\n0003.png,b"}
    assert taken(tmp_path / "c", two) == [(0, "a"), (1, "b")]


def test_a_submission_with_the_same_ids_is_not_read(tmp_path):
    files = {f"{split}/{i}.png": FILES[i + first] for split, first in (("train", 0), ("test", 4)) for i in range(2)}
    files |= {"train.csv": b"id,label\n0,b\n1,a", "sample_submission.csv": b"id,label\n0,a\n1,a"}
    assert taken(tmp_path, files) == [(0, "b"), (1, "a")]


def test_doubts_name_their_option(tmp_path):
    files = IMAGES | {"labels.csv": table("file;colour;size", "rrgg", "slsl")}
    with pytest.raises(TcmError, match=r"colour, size .*--label-column"):
        taken(tmp_path, files)
    outside = {"labels_from": tmp_path / "in/labels.csv", "label_column": "size"}
    assert taken(tmp_path, files, "images", **outside) == list(enumerate("slsl"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (table("file;label", ["a", "b", "", "a"]), "0002.png"),
        (table("file;label", "abab") + b"\n0001.png;a", "already has b"),
    ],
)
def test_a_missing_or_second_label_is_refused(content, cause, tmp_path):
    with pytest.raises(TcmError, match=cause):
        taken(tmp_path, IMAGES | {"labels.csv": content})
    assert len(taken(tmp_path, IMAGES | {"labels.csv": content}, labels=False)) == 4


def test_folders_stay_the_classes_unless_a_table_contradicts_them(tmp_path):
    files = {f"{'ab'[i // 2]}/000{i}.png": FILES[i] for i in range(4)}
    assert taken(tmp_path / "a", files | {"x.csv": table("file;label", "1100")}) == list(enumerate("aabb"))
    with pytest.raises(TcmError, match="--labels-from"):
        taken(tmp_path / "b", files | {"x.csv": table("file;label", "1010")})
