"""Folders of captioned images, as people really have them."""

import cProfile
import json
import pstats
import struct
import tracemalloc
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from support.faults import capped
from support.manual import example

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.data.image_decoding import fault_of, load_image
from mmopt_plugin.trainer.data.image_folder import scan_image_folder
from mmopt_plugin.trainer.data.settings import CaptionRules
from mmopt_plugin.trainer.data.transforms import ImageTransform

CAPTIONS = {"a.png": "a café, at night", "sub dir/b.JPG": 'the "big" one; 2 €'}
CSV = 'file_name,text\na.png,"a café, at night"\nsub dir/b.JPG,"the ""big"" one; 2 €"\n'
SEMICOLONS = 'file_name;text\na.png;a café, at night\nsub dir/b.JPG;"the ""big"" one; 2 €"\n'
TABS = 'file_name\ttext\na.png\ta café, at night\nsub dir/b.JPG\tthe "big" one; 2 €\n'
RECORDS = [dict(file_name=name, text=text) for name, text in CAPTIONS.items()]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def write_image(path, size=(6, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "red").save(path)


def captions_in(root):
    return {item.path.relative_to(root).as_posix(): item.caption for item in scan_image_folder(root)}


@pytest.fixture
def folder(tmp_path):
    for name in CAPTIONS:
        write_image(tmp_path / name)
    return tmp_path


def test_text_captions_in_an_untidy_folder(tmp_path):
    decomposed = unicodedata.normalize("NFD", "été 1.webp")
    for name in (
        "z.JPG",
        decomposed,
        "deep/er/v1.2.jpeg",
        "b.png",
        "b.bmp",
        ".cache/x.png",
        "__MACOSX/y.png",
    ):
        write_image(tmp_path / name)
    for junk in (".DS_Store", "._z.JPG", "Thumbs.db", "README.md"):
        (tmp_path / junk).write_bytes(b"\0\1")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    (tmp_path / "z.TXT").write_bytes("two\r\nlines\r\n".encode("utf-8-sig"))
    (tmp_path / "été 1.txt").write_bytes("夏の海".encode("utf-16"))
    (tmp_path / "deep/er/v1.2.txt").write_text("dotted")
    (tmp_path / "b.txt").write_text("by stem")
    (tmp_path / "b.png.txt").write_text("by full name")

    assert list(captions_in(tmp_path).items()) == [
        ("b.bmp", "by stem"),
        ("b.png", "by full name"),
        ("deep/er/v1.2.jpeg", "dotted"),
        ("z.JPG", "two lines"),
        (decomposed, "夏の海"),
    ]


TABLES = {
    "plain": ("metadata.csv", CSV.encode()),
    "excel-utf8": ("metadata.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
    "excel-mac": ("metadata.csv", CSV.replace("\n", "\r").encode()),
    "excel-unicode-text": ("metadata.csv", TABS.encode("utf-16")),
    "semicolons": ("Metadata.CSV", SEMICOLONS.encode()),
    "sep-line": ("metadata.csv", f"sep=;\n{SEMICOLONS}".encode()),
    "tabs": ("metadata.tsv", TABS.encode()),
    "pipes": ("metadata.csv", TABS.replace("\t", "|").encode()),
    "title": ("metadata.csv", f"My pictures,\n\n{CSV}".encode()),
    "empty-rows": ("metadata.csv", CSV.replace("\n", "\n,\n\n  \n").encode()),
    "empty-columns": ("metadata.csv", CSV.replace("\n", ",,\n").encode()),
    "header-case": ("metadata.csv", CSV.replace("file_name,text", " File Name , TEXT").encode()),
    "header-alias": ("metadata.csv", CSV.replace("file_name,text", "image,caption").encode()),
    "padding": ("metadata.csv", CSV.replace(',"', ' , "').replace('"\n', '" \n').encode()),
    "joined-exports": ("metadata.csv", CSV.encode("utf-8-sig") * 2),
    "windows-paths": ("metadata.csv", CSV.replace("sub dir/b.JPG", ".\\Sub Dir\\b.jpg").encode()),
    "line-break-in-cell": ("metadata.csv", CSV.replace(", at", ",\r\nat").encode()),
    "jsonl": ("metadata.jsonl", JSONL.encode()),
    "jsonl-windows": ("METADATA.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "jsonl-key-case": ("metadata.jsonl", JSONL.replace('"text"', '"Text"').encode()),
    "jsonl-line-separator": ("metadata.jsonl", JSONL.replace(", at", ",\u2028at").encode()),
    "jsonl-colours": ("metadata.jsonl", JSONL.replace("night", "\\u001b[32mnight\\u001b[0m\\u0000").encode()),
    "jsonl-as-array": ("metadata.jsonl", json.dumps(RECORDS, indent=2).encode()),
}


@pytest.mark.parametrize(("name", "content"), TABLES.values(), ids=TABLES)
def test_every_form_of_a_table_gives_the_same_captions(folder, name, content):
    (folder / name).write_bytes(content)
    assert captions_in(folder) == CAPTIONS


CAPTION_FILES = {
    "a.txt": "X",
    "metadata.csv": "file_name,text\na.png,X",
    "metadata.jsonl": '{"file_name": "a.png", "text": "X"}',
    "meta_cap.json": '{"a": {"caption": "X"}}',
    "a.json": '{"prompt": "X"}',
}


@pytest.mark.parametrize("name", CAPTION_FILES)
@pytest.mark.parametrize(
    ("encoding", "text"), [("gbk", "一只睡觉的猫"), ("cp1252", "café"), ("utf-16-le", "a")]
)
def test_an_encoding_without_a_mark_is_read_only_if_it_is_named(tmp_path, name, encoding, text):
    write_image(tmp_path / "a.png")
    (tmp_path / name).write_bytes(CAPTION_FILES[name].replace("X", text).encode(encoding))
    with pytest.raises(ConfigError, match=rf"{name} is not utf-8.*data\.caption_encoding"):
        scan_image_folder(tmp_path)
    assert all_captions(tmp_path, caption_encoding=encoding) == {"a.png": (text,)}


def test_a_named_encoding_garbles_no_unicode(tmp_path):
    write_image(tmp_path / "a.png")
    for encoding in ("gbk", "utf-8-sig", "utf-16"):  # in GBK, these three characters are valid UTF-8
        (tmp_path / "a.txt").write_bytes("一只猫".encode(encoding))
        assert all_captions(tmp_path, caption_encoding="gbk") == {"a.png": ("一只猫",)}
    (tmp_path / "a.txt").write_bytes("小猫".encode())
    with pytest.raises(ConfigError, match="reads as UTF-8 too"):
        all_captions(tmp_path, caption_encoding="gbk")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_captions_too_short_to_show_a_language(tmp_path, encoding):
    captions = ["ab", "café", "½ cup ½ cup", "×2 ¿qué?", "25°C «oui» ©2020", "Þór £5", "°C", "© 2020"]
    for i, caption in enumerate(captions):
        write_image(tmp_path / f"{i}.png")
        (tmp_path / f"{i}.txt").write_bytes(caption.encode(encoding))
    assert list(captions_in(tmp_path).values()) == captions


def test_a_quote_before_a_separator_inside_a_caption_is_kept(folder):
    (folder / "metadata.csv").write_text(CSV.replace("a café,", 'a ""café"" ,'), encoding="utf-8")
    assert captions_in(folder)["a.png"] == 'a "café" , at night'


def test_a_table_in_a_subfolder_mixes_with_text_files(folder):
    (folder / "sub dir/metadata.csv").write_text("id,text,file_name\n1,007,b.JPG\n")
    (folder / "sub dir/b.txt").write_text("the table comes first")
    (folder / "a.txt").write_text("NA")
    assert captions_in(folder) == {"a.png": "NA", "sub dir/b.JPG": "007"}


BAD_TABLES = {
    "no-header": ("metadata.csv", b"a.png,cat\n", "header row with the columns file_name and text"),
    "bare-comma": ("metadata.csv", b"file_name,text\n\na.png,a cat, asleep\n", "line 3 has more cells"),
    "open-quote": ("metadata.csv", b'file_name,text\na.png,"cat\nb.png,dog\n', "line 2: a quotation mark"),
    "two-texts": ("metadata.csv", b"file_name,caption,prompt\n", "both 'caption' and 'prompt'"),
    "two-captions": ("metadata.csv", CSV.encode() + b"a.png,other\n", "line 4: a.png has another caption"),
    "no-such-image": ("metadata.csv", CSV.encode() + b"c.png,gone\n", "line 4: there is no image 'c.png'"),
    "empty-cell": ("metadata.csv", b"file_name,text\na.png\n", "a.png: its caption in the metadata is empty"),
    "utf16-unknown": ("metadata.csv", f"œuvres\n{CSV}".encode("utf-16-le"), "Save it as UTF-8"),
    "zeroed-end": ("metadata.csv", CSV.encode() + bytes(99), "Save it as .*UTF-8"),
    "workbook": ("metadata.xlsx", b"PK", "metadata.xlsx is not read"),
    "broken-json": ("metadata.jsonl", JSONL.encode() + b"{'a': 1}\n", "line 3 is not valid JSON"),
    "cut-array": ("metadata.jsonl", json.dumps(RECORDS).encode()[:-1], "ends before its array is closed"),
    "no-text": ("metadata.jsonl", b'{"file_name": "a.png", "label": 1}', "line 1 has no 'text'"),
    "many-texts": ("metadata.jsonl", b'{"file_name": "a.png", "text": ["a", "b"]}', "must be one string"),
}


@pytest.mark.parametrize(("name", "content", "message"), BAD_TABLES.values(), ids=BAD_TABLES)
def test_a_bad_table_gets_a_message_that_names_the_cause(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        scan_image_folder(folder)


def test_all_faults_are_named_at_once(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    for name in ("cut.jpg", "cut too.png", "good.png", "lonely.png", "blank.png"):
        noise.save(tmp_path / name)
    for name in ("cut.jpg", "cut too.png"):
        data = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(data[: len(data) // 2])
    (tmp_path / "page.webp").write_text("<html>404</html>")
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "zero.png").touch()
    (tmp_path / "dangling.png").symlink_to("nowhere.png")
    for stem in ("cut", "cut too", "good", "page", "phone", "zero", "dangling"):
        (tmp_path / f"{stem}.txt").write_text("a caption")
    (tmp_path / "blank.txt").write_text(" \n")

    with pytest.raises(ConfigError) as caught:
        scan_image_folder(tmp_path)
    named = [line.strip().partition(":")[0] for line in str(caught.value).splitlines()[1:]]
    assert named == sorted({path.name for path in tmp_path.iterdir() if path.suffix != ".txt"} - {"good.png"})


def test_a_missing_or_empty_root(tmp_path):
    with pytest.raises(ConfigError, match="nowhere does not exist"):
        scan_image_folder(tmp_path / "nowhere")
    with pytest.raises(ConfigError, match="no images"):
        scan_image_folder(tmp_path)


def palette_image():
    image = Image.new("P", (3, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


PIXELS = {
    "grey.png": (Image.new("L", (3, 2), 77), {}, (77, 77, 77)),
    "bilevel.png": (Image.new("1", (3, 2), 1), {}, (255, 255, 255)),
    "16-bit.png": (Image.new("I;16", (3, 2), 100 * 257), {}, (100, 100, 100)),
    "dark-16-bit.tif": (Image.new("I;16B", (3, 2), 200), {}, (1, 1, 1)),
    "float.tif": (Image.new("F", (3, 2), 0.2), {}, (51, 51, 51)),
    "palette.gif": (palette_image(), {}, (10, 20, 30)),
    "clear-palette.png": (palette_image(), dict(transparency=1), (255, 255, 255)),
    "clear.png": (Image.new("RGBA", (3, 2), (0, 0, 0, 0)), {}, (255, 255, 255)),
    "half-clear.webp": (Image.new("RGBA", (3, 2), (255, 0, 0, 51)), dict(lossless=True), (255, 204, 204)),
    "half-clear-grey.png": (Image.new("LA", (3, 2), (0, 51)), {}, (204, 204, 204)),
    "cmyk.jpg": (Image.new("CMYK", (3, 2), (255, 0, 0, 0)), dict(quality=100), (0, 255, 255)),
}


@pytest.mark.parametrize("name", PIXELS)
def test_every_mode_loads_as_rgb(tmp_path, name):
    image, options, colour = PIXELS[name]
    image.save(tmp_path / name, **options)
    pixels = load_image(tmp_path / name)
    assert pixels.dtype == np.uint8
    np.testing.assert_array_equal(pixels, np.broadcast_to(colour, (2, 3, 3)))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(tmp_path, suffix, orientation, turns):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(upright, turns)).save(tmp_path / f"photo{suffix}", exif=exif)
    np.testing.assert_array_equal(load_image(tmp_path / f"photo{suffix}") > 127, upright > 127)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_pillows(tmp_path, orientation):
    exif, noise = Image.Exif(), np.random.default_rng(0).integers(0, 256, (3, 5, 3), dtype=np.uint8)
    exif[0x0112] = orientation
    Image.fromarray(noise).save(tmp_path / "a.png", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    np.testing.assert_array_equal(load_image(tmp_path / "a.png"), expected)


def test_an_rgb_pictures_colour_profile_is_used(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red, blue = (profile.index(tag) + 4 for tag in (b"rXYZ", b"bXYZ"))
    swapped = bytearray(profile)  # a colour space whose first primary is blue
    for tag, other in ((red, blue), (blue, red)):
        struct.pack_into("4s", swapped, tag, profile[other : other + 4])
    for icc, colour in ((bytes(swapped), [0, 0, 255]), (b"broken", [255, 0, 0])):
        for mode in ("RGB", "RGBA"):
            Image.new(mode, (2, 2), "red").save(tmp_path / "a.png", icc_profile=icc)
            assert load_image(tmp_path / "a.png")[0, 0].tolist() == colour


def test_a_png_with_an_editors_history(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", "<rdf:li>xmp.did:0</rdf:li>" * 100_000, zip=True)
    Image.new("RGB", (2, 2), "red").save(tmp_path / "a.png", pnginfo=chunks)
    assert fault_of(tmp_path / "a.png") is None
    assert load_image(tmp_path / "a.png")[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("shape", [(1, 600), (3000, 2)])
def test_a_thin_picture_is_cropped_before_it_is_enlarged(tmp_path, shape):
    line = np.zeros(shape, np.uint8)
    line.flat[line.size * 2 // 5 : line.size * 3 // 5] = 255
    Image.fromarray(line).save(tmp_path / "a.png")
    with capped(megabytes=200):
        pixels = ImageTransform(None, size=1024)(tmp_path / "a.png")
    assert pixels.shape == (3, 1024, 1024) and pixels.min() == 1


def test_a_16_bit_picture_takes_few_bytes_a_pixel(tmp_path):
    greys = np.arange(4000, dtype=np.uint16) % 256
    Image.fromarray(np.repeat(greys * 257, 4000).reshape(4000, 4000)).save(
        tmp_path / "a.png", compress_level=1
    )
    with capped(megabytes=7 * 16):
        pixels = load_image(tmp_path / "a.png")
    np.testing.assert_array_equal(pixels[:, -1, 2], greys)


def test_a_corrupt_image_is_named_when_loaded(tmp_path):
    (tmp_path / "bad.png").write_text("no")
    with pytest.raises(ConfigError, match=r"bad\.png: is corrupt"):
        load_image(tmp_path / "bad.png")


def test_the_example_in_the_docs(tmp_path):
    (tmp_path / "metadata.csv").write_text(example("caption-table"))
    for name in ("beach.JPG", "pets/cat.png"):
        write_image(tmp_path / name)
    (tmp_path / "pets/cat.txt").write_text("a cat")
    assert captions_in(tmp_path) == {"beach.JPG": "a beach, at dusk", "pets/cat.png": "a cat"}


def test_a_work_dir_inside_the_folder_is_not_data(folder):
    (folder / "metadata.csv").write_text(CSV, encoding="utf-8")
    for name in ("loss.png", "samples.png"):
        write_image(folder / "run" / name)
    (folder / "run/iter_10.pth").touch()
    assert captions_in(folder) == CAPTIONS


def all_captions(root, **rules):
    return {item.path.name: item.captions for item in scan_image_folder(root, CaptionRules(**rules))}


def test_a_folder_as_kohya_leaves_it(tmp_path):
    for name in ("10_sks dog/a.png", "10_sks dog/b.png", "10_sks dog/c.png", "2024_trip/d.png"):
        write_image(tmp_path / name)
    (tmp_path / "10_sks dog/a.caption").write_text("a dog\nan animal\n")
    (tmp_path / "10_sks dog/a.npz").write_bytes(b"PK")
    (tmp_path / "10_sks dog/b.caption").write_text("a sentence")
    (tmp_path / "10_sks dog/b.txt").write_text("some, tags")
    with pytest.raises(ConfigError, match=r"d\.png: no caption"):
        scan_image_folder(tmp_path)
    entry = dict(caption="a hill\na slope", tags="green, sky", train_resolution=[512, 512])
    (tmp_path / "meta_lat.json").write_text(json.dumps({"C:\\data\\2024_trip\\d.png": entry}))

    with pytest.warns(UserWarning, match=r"c\.png has no caption, and gets its folder's name"):
        assert all_captions(tmp_path, caption_lines="random") == {
            "a.png": ("a dog", "an animal"),
            "b.png": ("some, tags",),
            "c.png": ("sks dog",),
            "d.png": ("a hill, green, sky", "a slope, green, sky"),
        }
    (tmp_path / "10_sks dog/c.png").unlink()
    first = all_captions(tmp_path, caption_lines="first", caption_extension=".caption")
    assert (first["a.png"], first["b.png"]) == (("a dog",), ("a sentence",))
    (tmp_path / "meta_cap.json").write_text(json.dumps({"d": dict(caption="another")}))
    with pytest.raises(ConfigError, match=r"different captions in meta_cap\.json and meta_lat\.json"):
        scan_image_folder(tmp_path)


def test_a_folder_as_onetrainer_leaves_it(tmp_path):
    for name in ("a red cat.png", "a red cat-masklabel.png", "a red cat-condlabel.png"):
        write_image(tmp_path / name)
    with pytest.raises(ConfigError, match=r"OneTrainer label.*ignore_masks"):
        all_captions(tmp_path, default_caption="sks")
    for rule, caption in [
        (dict(captions_from_names=True), "a red cat"),
        (dict(default_caption="sks"), "sks"),
    ]:
        assert all_captions(tmp_path, ignore_masks=True, **rule) == {"a red cat.png": (caption,)}


def test_a_folder_as_sana_leaves_it(tmp_path):
    for name in ("0.jpg", "1.png", "unlisted.png"):
        write_image(tmp_path / name)
    (tmp_path / "meta_data.json").write_text(json.dumps(dict(img_names=["0", "0", "0.png", "1.png"])))
    (tmp_path / "0.txt").write_text("a cat")
    (tmp_path / "0_VILA.json").write_text(json.dumps({"0": {"VILA": "a tabby"}}))
    (tmp_path / "0_VILA_clip_score.json").write_text(json.dumps({"0": {"VILA": "27.1"}}))
    (tmp_path / "1.json").write_text(json.dumps(dict(prompt="a dog", width=6, height=4)))
    with pytest.warns(UserWarning, match=r"unlisted\.png is left out"):
        found = all_captions(tmp_path, caption_suffixes=("_VILA",))
    assert found == {"0.jpg": ("a cat", "a tabby"), "1.png": ("a dog",)}


@pytest.mark.parametrize("root", [".", "InternImgs"])
@pytest.mark.parametrize("place", ["InternData", "InternData/partition"], ids=["sigma", "alpha"])
def test_a_folder_as_pixart_leaves_it(tmp_path, root, place):
    prompts = {"0.png": "a kite", "part1/0.png": "a boat", "gone.png": "a picture that was deleted"}
    for name in ("0.png", "part1/0.png", "own.png"):
        write_image(tmp_path / "InternImgs" / name)
    (tmp_path / "InternImgs/own.txt").write_text("its own")
    (tmp_path / place).mkdir(parents=True)
    entries = [dict(path=name, prompt=text, ratio=1.5, sharegpt4v="") for name, text in prompts.items()]
    (tmp_path / place / "data_info.json").write_text(json.dumps(entries))
    assert list(captions_in(tmp_path / root).values()) == ["a kite", "its own", "a boat"]
    with pytest.raises(ConfigError, match="folder above it"):
        scan_image_folder(tmp_path / "InternData")
    (tmp_path / "InternImgs/own.txt").unlink()
    (tmp_path / place / "data_info.json").write_text("// by hand")
    with pytest.raises(ConfigError, match=r"data_info\.json: line 1 is not valid JSON[^\n]*$"):
        scan_image_folder(tmp_path / root)


def sanas_index_in_each(folder):
    (folder / "meta_data.json").write_text(json.dumps(dict(img_names=["0"])))
    (folder / "0.txt").write_text(folder.name)


def kohyas_list_in_each(folder):
    (folder / "meta_cap.json").write_text(json.dumps({"0": dict(caption=folder.name)}))


def kohyas_list_above(folder):
    entries = {f"D:/data/{folder.name}/0.png": dict(caption=folder.name)}
    (folder.parent / f"meta_{folder.name}.json").write_text(json.dumps(entries))


@pytest.mark.parametrize("describe", [sanas_index_in_each, kohyas_list_in_each, kohyas_list_above])
def test_the_work_grows_in_step_with_the_folders(tmp_path, describe):
    calls = []
    for count in (15, 120):
        root = tmp_path / str(count)
        for index in range(count):
            write_image(root / f"f{index}/0.png")
            describe(root / f"f{index}")
        with cProfile.Profile() as profile:
            images = scan_image_folder(root)
        assert [image.caption for image in images] == sorted(f"f{index}" for index in range(count))
        calls.append(pstats.Stats(profile).total_calls / count)
    assert calls[1] < 1.3 * calls[0]


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("metadata.csv", "file_name,text\n", '"{}.png" ,"a cat, asleep"\n', ""),
        ("metadata.jsonl", "[", '{{"file_name": "{}.png", "text": "a cat"}},', "]"),
    ],
)
@pytest.mark.slow
def test_a_table_takes_little_more_memory_than_its_text(tmp_path, name, start, row, end):
    write_image(tmp_path / "0.png")
    size = (tmp_path / name).write_text(start + "".join(map(row.format, range(6000))) + end)
    fault_of(tmp_path / "0.png")  # Pillow imports its decoders now
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="and 5,979 more"):
            scan_image_folder(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * size + 200_000  # the first faults are kept


def test_many_faults_get_a_short_message(tmp_path):
    write_image(tmp_path / "0.png")
    for index in range(1, 1000):
        (tmp_path / f"{index}.png").write_bytes((tmp_path / "0.png").read_bytes())
    with pytest.raises(ConfigError, match="and 980 more") as caught:
        scan_image_folder(tmp_path)
    assert len(str(caught.value).splitlines()) < 25


@pytest.mark.parametrize(
    ("name", "mode", "size", "megabytes"),
    [
        ("a.jpg", "L", (16320, 12240), 300),
        ("a.png", "P", (13000, 13000), 450),
        ("b.png", "1", (100_000, 701), 450),
    ],
)
@pytest.mark.slow
def test_a_huge_picture_is_read_in_little_memory(tmp_path, name, mode, size, megabytes):
    image, exif = Image.new(mode, size), Image.Exif()
    if mode == "P":
        image.putpalette([0, 0, 0] * 255 + [255, 255, 255])
    image.paste(255, (0, 0, size[0] // 2, size[1]))
    exif[0x0112] = 6  # the left half is the top
    image.save(tmp_path / name, exif=exif, compress_level=1)
    del image
    with capped(megabytes, cpu_seconds=60):
        assert fault_of(tmp_path / name) is None
        pixels = load_image(tmp_path / name)
    assert 8e6 < pixels.shape[0] * pixels.shape[1] <= 32e6 and pixels.shape[0] >= pixels.shape[1]
    half = len(pixels) // 2
    assert pixels[: half - 8].min() > 250 and pixels[half + 8 :].max() < 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("size", "limit"),
    [("17321 17321", "300,000,000"), ("60000 60000", "300,000,000"), ("1 100001", "100,000")],
)
def test_a_picture_past_the_limit_is_refused_from_its_header(tmp_path, size, limit):
    (tmp_path / "a.pgm").write_text(f"P5 {size} 255\n")
    with pytest.raises(ConfigError, match=rf"a\.pgm: .* limit of {limit} pixels"), capped():
        all_captions(tmp_path, default_caption="a")
