import shutil
from pathlib import Path

import pytest

from maskconv.data import load_dataset
from maskconv.data.sources.layouts import list_images
from maskconv.utils.errors import UserError


def load(root, **options):
    return load_dataset("folder", str(root), image_size=8, **options)


@pytest.fixture
def folders(class_folders):
    return class_folders({"cat": 3, "dog": 3})


@pytest.fixture
def flat(folders, tmp_path):
    """The same images in one folder, with (file, label, split) for each."""
    (tmp_path / "flat/images").mkdir(parents=True)
    for path in folders.rglob("*.png"):
        shutil.copy(path, tmp_path / "flat/images")
    return tmp_path / "flat", [(path.name, *path.name.split("_")[:2]) for path in sorted(folders.rglob("*.png"))]


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("file,label,split\n", "{0},{1},{2}\n"),
        ("Photos, 2024;;\nName;Pets;\nfile;label;split\n", "{0};{1};{2}\n"),
        ("\ufeffMy pets;;\r\n;;\r\nFile name;Class;Set\r\n", '"images\\{0}"; {1} ;{2}\r\n;;\r\n'),
        ("sep=\t\n\tSPLIT\tnotes\tCategory\timage_id\n", '7\t{2}\t"a\tb\nc"\t{1}\t{3}\n'),
        (",path,diagnosis,split\n", "1,C:/Users/me/images/{0},{1},{2}\n1,./images/{0},{1},{2}\n"),
    ],
)
def test_a_table_as_people_save_it_gives_what_class_folders_give(folders, flat, header, line):
    root, rows = flat
    text = header + "".join(line.format(*row, row[0].removesuffix(".png")) for row in reversed(rows))
    (root / "Pets.CSV").write_bytes(text.encode())
    for other in ("masks", "notes"):
        (root / other).mkdir()
    assert load(root).fingerprint == load(root / "Pets.CSV").fingerprint == load(folders).fingerprint


@pytest.mark.parametrize(("column", "file"), [("label", "{0}"), ("diagnosis", "{1}/{0:03}")])
def test_each_split_may_have_its_table_and_its_own_image_of_one_name(folders, tmp_path, column, file):
    for split in ("train", "test"):
        (tmp_path / "kaggle" / split).mkdir(parents=True)
        paths = sorted((folders / split).rglob("*.png"))
        for index, path in enumerate(paths):
            shutil.copy(path, tmp_path / f"kaggle/{split}/{index:03}.png")
        lines = [f"{file.format(index, split)},{path.parent.name}" for index, path in enumerate(paths)]
        (tmp_path / f"kaggle/{split}.csv").write_text("\n".join([f"id,{column}", *lines]))
    assert load(tmp_path / "kaggle").fingerprint == load(folders).fingerprint
    (tmp_path / "kaggle/test.csv").write_text("id,width\n0,8\n")
    assert (len(load(tmp_path / "kaggle").train), len(load(tmp_path / "kaggle").test)) == (5, 1)


def test_numbers_are_sorted_as_numbers_and_an_edited_label_is_noticed(flat):
    root, rows = flat
    for labels, classes in (
        (["10", "2.0", "02", "9.0E+00"], ("2", "9", "10")),
        (["b", "c", "b", "a"], ("a", "b", "c")),
    ):
        lines = [f"{row[0]},{labels[index % 4]}" for index, row in enumerate(rows)]
        (root / "labels.csv").write_text("\n".join(["image,label", *lines]))
        assert load(root).classes == classes


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"gone.png,cat,train", "Line 14 .* names 'gone.png', which is no image"),
        (b"cat_train_00.png,,train", "Line 14 .* has no label"),
        (b"cat_train_00.png,#REF!,train", "Line 14 .* has no label"),
        (b"cat_train_00.png,dog,train", "Line 14 .* as 'dog' for train, but Line 8 "),
        (b"cat_train_00.png,cat,test", "Line 8 .* for train, but Line 14 .* for test"),
        (b"cat_train_00.png,cat,later", "Line 14 .* has the split 'later'"),
        (b"cat_train_00.png,cat,train,big", "Line 14 .* more cells than the header"),
        (b'cat_train_00.png,cat,"train\ndog_train_00.png,dog,train', "Line 14 .* quote that is never closed"),
        (b"cat_train_00.png,caf\xe9,train", 'Save it as "CSV UTF-8"'),
    ],
)
def test_a_faulty_line_is_named(flat, line, message):
    root, rows = flat
    (root / "labels.csv").write_bytes("\n".join(["file,label,split", *map(",".join, rows), ""]).encode() + line)
    with pytest.raises(UserError, match=message):
        load(root)


def test_a_word_among_numbers_is_refused_and_a_class_of_one_row_is_named(flat, caplog):
    root, rows = flat

    def write(labels):
        lines = [f"{row[0]},{label}" for row, label in zip(rows, labels, strict=True)]
        (root / "labels.csv").write_text("\n".join(["image,label", *lines]))

    write([*"01" * 5, "0", "l"])
    with pytest.raises(UserError, match=r"Line 13 .* 'l', and all others are numbers"):
        load(root)
    write([*["cat", "dog"] * 5, "cat", "dgo"])
    load(root)
    assert "only one of the class 'dgo'" in caplog.text


def test_the_missing_value_of_r_is_no_class(flat):
    root, rows = flat
    lines = [f'"{row[0]}",{label}' for row, label in zip(rows, ['"cat"', '"dog"', "NA"] * 4, strict=True)]
    (root / "labels.csv").write_text("\n".join(['"image","label"', *lines]))
    with pytest.raises(UserError, match=r"Line 4 .* 'NA', which is how R"):
        load(root)


@pytest.mark.parametrize(("header", "message"), [("", "has no header"), ("file,class,category", "both columns")])
def test_unclear_columns_are_refused(flat, header, message):
    root, rows = flat
    (root / "labels.csv").write_text("\n".join([header, *map(",".join, rows)]))
    with pytest.raises(UserError, match=message):
        load(root)


def listed(tmp_path, files, rows, name="labels.csv"):
    """The files that a table of `rows` gets, in the order of their names."""
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    (tmp_path / name).write_text("file,label\n" + "".join(f"{row},{n % 2}\n" for n, row in enumerate(rows)))
    return sorted(Path(file).relative_to(tmp_path).as_posix() for file in list_images(tmp_path).files)


def each(*patterns, count=6):
    return [pattern.format(number) for pattern in patterns for number in range(count)]


@pytest.mark.parametrize(
    ("meant", "others", "rows", "table"),
    [
        (each("{}.png"), each("old/train/{}.png", "train/{}.png"), each("{}.png"), "labels.csv"),
        (each("{}.png"), each("old/{}.png"), each("{}"), "labels.csv"),
        (each("train/{}.png"), each("{}.png"), each("{}.png"), "train/metadata.csv"),
        (each("train/{}.png"), each("test/{}.png"), each("{}"), "train.csv"),
        (each("aB{}.png", "Ab{}.png"), [], each("aB{}.png", "Ab{}.png"), "labels.csv"),
        (each("all/aB{}.png", "all/Ab{}.png"), [], each("aB{}", "Ab{}"), "labels.csv"),
        (each("all/{}.JPG"), [], each("All/{}.jpg"), "labels.csv"),
        (each("one/a{}.png", "two/b{}.png"), [], each("a{}", "b{}"), "labels.csv"),
        (each("{0}/a{0}.png"), [], each("a{}.png"), "labels.csv"),
        (each("a/x/{}.png", "b/x/{}.png"), [], each("/home/me/a/x/{}.png", "/home/me/b/x/{}.png"), "labels.csv"),
        (each("x/{}.png"), each("old/x/{}.png"), each("project/x/{}.png"), "labels.csv"),
    ],
)
def test_each_row_gets_the_file_that_it_means(tmp_path, meant, others, rows, table):
    assert listed(tmp_path, meant + others, rows, table) == sorted(meant)


@pytest.mark.parametrize(
    ("files", "rows", "namesake", "missing"),
    [
        (each("a/x/{}.png", "b/x/{}.png"), each("a/x/{}.png", "b/x/{}.png"), "a/x/9.png", "b/x/9.png"),
        (each("a/x/{}.png", "b/x/{}.png"), each("D:/a/x/{}.png", "D:/b/x/{}.png"), "a/x/9.png", "D:/b/x/9.png"),
        (each("{}.png"), each("{}.png"), "old/9.png", "9.png"),
        (each("{}.png"), each("{}.png"), "9.png", "gone/9.png"),
        (each("x/{}.png"), each("x/{}.png"), "9.png", "x/9.png"),
        (each("x/{}.png"), each("x/{}.png"), "old/x/9.png", "x/9.png"),
        (each("x/{}.png"), each("x/{}.png"), "x/9.jpg", "x/9.png"),
        (each("x/{}.png"), each("{}"), "old/9.png", "9"),
        (each("train/{}.png", "test/{}.png", count=2), ["0", "1"], "test/9.png", "9"),
        (each("x/{}.png"), [*each("x/{}.png"), "x/a9.png", "x/1.png"], "x/a9.png", "x/A9.png"),
    ],
)
def test_a_missing_image_is_never_replaced_by_a_namesake(tmp_path, files, rows, namesake, missing):
    with pytest.raises(UserError, match=missing):
        listed(tmp_path, [*files, namesake], [*rows, missing])


@pytest.mark.parametrize("labels", [("a", "A"), ("x2", "x²"), ("é", "e\u0301"), ("ss", "ß")])
def test_labels_that_may_be_one_class_or_two_need_the_key_that_says_which(flat, labels):
    root, rows = flat
    lines = [f"{row[0]},{label}" for row, label in zip(rows, [labels[0], *labels, "z"] * 3, strict=True)]
    (root / "labels.csv").write_text("\n".join(["image,label", *lines]), encoding="utf-8")
    with pytest.raises(UserError, match=r"Line 4 .* Line 2 .*data\.spelling=keep"):
        load(root)
    assert set(load(root, spelling="keep").classes) == {*labels, "z"}
    assert set(load(root, spelling="merge").classes) == {labels[0], "z"}


@pytest.mark.parametrize("label", ["1,200", "1.200", "1 200"])
def test_a_label_that_may_have_a_thousands_separator_needs_the_key(flat, label):
    root, rows = flat
    lines = [f"{row[0]};{name}" for row, name in zip(rows, ["2", label] * 6, strict=True)]
    (root / "labels.csv").write_text("\n".join(["image;label", *lines]))
    with pytest.raises(UserError, match=r"Line 3 .* thousands separator"):
        load(root)
    assert load(root, spelling="keep").classes == (label, "2")


def test_a_label_with_one_spelling_stays_as_it_is_written(flat):
    root, rows = flat
    lines = [f"{row[0]},{label}" for row, label in zip(rows, ["m²", "①"] * 6, strict=True)]
    (root / "labels.csv").write_text("\n".join(["image,label", *lines]), encoding="utf-8")
    assert load(root).classes == ("m²", "①")
