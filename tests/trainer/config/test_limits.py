"""Input past a limit gets a quick refusal, and no small file gets anything but a result or a ConfigError."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.faults import capped

from mmopt_plugin import ConfigError
from mmopt_plugin.trainer.config import limits
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.data.caption_tables import TABLE_NAMES, read_table
from mmopt_plugin.trainer.data.image_folder import scan_image_folder

HEADER = "file_name,text\n"


def read(path):
    if path.suffix == ".txt":
        Image.new("RGB", (1, 1)).save(path.with_suffix(".png"))
        return scan_image_folder(path.parent)
    return list(read_table(path)) if path.name in TABLE_NAMES else read_config(path)


def aliases(form):
    levels = (f"a{i}: &a{i} {form % ', '.join([f'*a{i - 1}'] * 9)}\n" for i in range(1, 10))
    return "a0: &a0 {x: 1}\n" + "".join(levels)


def nested(depth):
    return "[" * depth + "1" + "]" * depth


def record(text='"cat"', other="1"):
    return f'{{"file_name": "a.png", "text": {text}, "other": {other}}}\n'


TOO_MUCH = {
    "aliases": ("c.yaml", lambda: aliases("[%s]"), limits.VALUES),
    "merges": ("c.yaml", lambda: aliases("{<<: [%s]}"), limits.VALUES),
    "aliased-text": ("c.yaml", lambda: f"a: &a {'x' * 10**4}\nb: [{'*a,' * 999}]", limits.CONFIG_SIZE),
    "alias-in-itself": ("c.yaml", lambda: "a: &a [*a]", limits.NESTING),
    "shared-lists": ("c.py", lambda: "a = [1] * 999\nb = [a] * 999", limits.VALUES),
    "long-config": ("c.py", lambda: "#" * 2_000_001, limits.CONFIG_SIZE),
    "deep-python": ("c.py", lambda: f"a = {nested(32)}", limits.NESTING),
    "deep-yaml": ("c.yaml", lambda: f"a: {nested(10**5)}", limits.NESTING),
    "deep-json": ("c.json", lambda: f'{{"a": {nested(10**5)}}}', limits.NESTING),
    "deep-json5": ("c.json", lambda: f'//\n{{"a": {nested(10**5)}}}', limits.NESTING),
    "deep-record": ("metadata.jsonl", lambda: record(other=nested(32)), limits.NESTING),
    "very-deep-record": ("metadata.jsonl", lambda: record(other=nested(10**5)), limits.NESTING),
    "long-record": ("metadata.jsonl", lambda: record(json.dumps("x" * 100_001)), limits.CELL_LENGTH),
    "long-cell": ("metadata.csv", lambda: f"{HEADER}a.png,{'x' * 100_001}", limits.CELL_LENGTH),
    "longer-cell": ("metadata.csv", lambda: f"{HEADER}a.png,{'x' * 200_000}", limits.CELL_LENGTH),
    "long-title": ("metadata.csv", lambda: f"{'x' * 200_000}\n{HEADER}", limits.CELL_LENGTH),
    "huge-cell": ("metadata.csv", lambda: f'{HEADER}a.png,"{"x" * 10**8}"', limits.TABLE_LINE),
    "tall-cell": ("metadata.csv", lambda: HEADER + 'a.png,"' + '"" \n' * 10**7 + '"', limits.CELL_LENGTH),
    "long-caption": ("a.txt", lambda: "x" * 10**7, limits.CAPTION_FILE_SIZE),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "text", "limit"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_a_refusal_names_the_file_and_the_limit(tmp_path, name, text, limit):
    (path := tmp_path / name).write_text(text())
    with pytest.raises(ConfigError, match=f"{name}.* limit of {limit.most:,} {limit.unit}"), capped():
        read(path)
    path.unlink()


def test_a_huge_table_is_refused_unread(tmp_path):
    with open(path := tmp_path / "metadata.csv", "wb") as file:
        file.truncate(10**9 + 1)
    with pytest.raises(ConfigError, match=r"metadata\.csv is past the limit of 1,000,000,000"), capped():
        read(path)
    path.unlink()


def test_bases_that_multiply(tmp_path):
    for i in range(30):
        (tmp_path / f"{i}.yaml").write_text(f"_base_: {[f'{i + 1}.yaml'] * 2 if i < 29 else []}")
    with pytest.raises(ConfigError, match=r"\.yaml: its _base_ is past the limit of 100 files"), capped():
        read(tmp_path / "0.yaml")


@pytest.mark.parametrize(
    ("name", "form"), [("c.py", "a = %s"), ("c.yaml", "a: %s"), ("c.json", '//\n{"a": %s}')]
)
def test_the_deepest_config_is_read(tmp_path, name, form):
    (tmp_path / name).write_text(form % nested(31))
    assert read(tmp_path / name).a == json.loads(nested(31))


def test_the_longest_cell_and_many_rows_are_read(tmp_path):
    rows = 'a.png,"' + '""' * 100_000 + '" \n' + 'b.png,"a cat, asleep"\n' * 100_000
    (tmp_path / "metadata.csv").write_text(HEADER + rows)
    with capped(megabytes=200):
        first, *others = read(tmp_path / "metadata.csv")
    assert (first.text, len(others), others[-1].text) == ('"' * 100_000, 100_000, "a cat, asleep")


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[3] / "docs/training.md").read_text(encoding="utf-8")
    stated = [f"{x.most:,} {x.unit}" for x in vars(limits).values() if isinstance(x, limits.Limit)]
    assert stated and [limit for limit in stated if f"| {limit} |" not in page] == []


PIECES = [
    *"\n\n\r\t ,;|:=\"'[]{}()#\\-\0\ufeffé",
    *["a", "1", "1e-4", "null", "&a ", "*a", "<<: ", "!!int ", "---\n", "//", "sep=", '"a": ', "a: ", "a = "],
    *["_base_", "train", "_delete_", "custom_imports", "{{_base_.a}}", "# coding: ", "file_name", "text"],
]
STARTS = ["", "sep=", HEADER, record(), '{"a": ', "train:\n  ", "_base_: ", "custom_imports: ", "a = "]
TEXTS = st.tuples(st.sampled_from(STARTS), st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
ENCODINGS = st.sampled_from(["utf-8", "utf-8", "utf-16", "utf-16-be", "cp1252"])
FILES = st.binary(max_size=40) | st.builds(
    lambda text, encoding: "".join(text).encode(encoding, "ignore"), TEXTS, ENCODINGS
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["c.py", "c.yaml", "c.json", "metadata.csv", "metadata.jsonl", "a.txt"])
def test_any_small_file_gives_a_result_or_a_config_error(tmp_path, name):
    @settings(max_examples=300, derandomize=True, database=None, deadline=None)
    @given(FILES)
    def check(data):
        (tmp_path / name).write_bytes(data)
        try:
            assert read(tmp_path / name) is not None
        except ConfigError as error:
            assert name in str(error) or "custom_imports" in str(error)

    check()


KEYS = st.sampled_from(["a", "a.png", "prompt", "caption", "tags", "img_names", "", "\0", "../a"])
SCALARS = KEYS | st.sampled_from([None, True, 1, 1.5, "a cat", "\ud83d"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.json", "meta_cap.json", "meta_data.json"])
def test_any_json_of_another_layout_gives_text_or_a_config_error(tmp_path, name):
    Image.new("RGB", (1, 1)).save(tmp_path / "a.png")

    @settings(max_examples=200, derandomize=True, database=None, deadline=None)
    @given(FILES | st.dictionaries(KEYS, VALUES).map(lambda content: json.dumps(content).encode()))
    def check(data):
        (tmp_path / name).write_bytes(data)
        try:
            assert all(image.caption.encode() for image in scan_image_folder(tmp_path))
        except ConfigError as error:
            assert str(tmp_path) in str(error)

    check()
