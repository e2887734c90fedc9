"""Dense and sparse frames, and cluster logs."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pytest
import tifffile

import hitmill
from hitmill.readers import Upload, open_batches, retry_with_wider_types
from hitmill.readers.formats.frames import images, tokens


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Make frames and lines cross the chunks."""
    monkeypatch.setattr(tokens, "CHUNK_BYTES", 97)
    monkeypatch.setattr(images, "BLOCK_PIXELS", 50)


def read_rows(*files, format="frames", **settings):
    """Return the hits as tuples of event, x, y and charge. Batches must give the same."""
    uploads, settings = [Upload(data) for data in files], {"format": format, **settings}
    table = hitmill.read(uploads, **settings)
    batches = retry_with_wider_types(
        lambda types: list(open_batches(uploads, settings, 7, types, purpose="read"))
    )
    assert pa.concat_tables(batch.to_table() for batch in batches).to_pylist() == table.to_pylist()
    return list(zip(*table.to_pydict().values(), strict=True))


def make_frames(seed, shape=(6, 9, 9)):
    """Return a stack with empty frames. An odd seed gives fractions."""
    rng = np.random.default_rng(seed)
    frames = rng.integers(1, 900, shape) * (rng.random(shape) < 0.15)
    frames[[0, 3]] = 0
    return frames / 4 if seed % 2 else frames


def list_hits(frames):
    return [(event, x, y, value) for (event, y, x), value in np.ndenumerate(frames) if value > 0]


def encode_dense(frames, delimiter=" ", number_format="g"):
    lines = (
        delimiter.join(format(value, number_format) for value in row) for frame in frames for row in frame
    )
    return "".join(f"{line}\n" for line in lines).encode()


def encode_sparse(frames, delimiter="\t"):
    parts = ("".join(f"{x} {y} {value}\n" for _, x, y, value in list_hits([frame])) for frame in frames)
    return "#\n".join(parts).replace(" ", delimiter).encode()


def encode_clog(frames):
    text = ""
    for event, frame in enumerate(frames):
        pixels = (f"[{x}, {y}, {value}]" + " \n"[x % 2] for _, x, y, value in list_hits([frame]))
        text += f"Frame {event} (1700000000.000000, 1.000000 s)\n{''.join(pixels)}\n"
    return text.encode()


def encode_npy(frames):
    np.save(stream := io.BytesIO(), frames)
    return stream.getvalue()


def encode_tiff(frames, **options):
    tifffile.imwrite(stream := io.BytesIO(), frames, **options)
    return stream.getvalue()


TEXT_ENCODERS = [(encode_dense, "frames"), (encode_sparse, "frames"), (encode_clog, "clog")]
SAVED_FORMS = {
    "plain": lambda data: data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "BOM": lambda data: data.decode().encode("utf-8-sig"),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "gzip": gzip.compress,
    "no last newline": bytes.rstrip,
    "trailing spaces": lambda data: data.replace(b"\n", b" \n"),
    "decimal commas": lambda data: data.replace(b".", b","),
}


@pytest.mark.parametrize("save", SAVED_FORMS.values(), ids=SAVED_FORMS)
@pytest.mark.parametrize(("encode", "format"), TEXT_ENCODERS)
def test_text_frames_give_their_pixels(encode, format, save):
    for seed in range(2):
        frames = make_frames(seed)
        assert read_rows(save(encode(frames)), format=format) == list_hits(frames)


@pytest.mark.parametrize("delimiter", ["\t", ",", ", ", ";", "   "])
def test_any_delimiter_and_number_format_is_read(delimiter):
    frames = make_frames(1)
    for data in (
        encode_dense(frames, delimiter),
        encode_dense(frames, delimiter, ".6e"),
        encode_sparse(frames, delimiter),
    ):
        assert read_rows(data) == list_hits(frames)


@pytest.mark.parametrize(
    "encode",
    [
        encode_npy,
        lambda frames: encode_npy(np.asfortranarray(frames)),
        lambda frames: encode_npy(frames.astype(">f4")),
        encode_tiff,
        lambda frames: encode_tiff(frames, compression="zlib", bigtiff=True),
        lambda frames: encode_tiff(frames.astype(np.float32), imagej=True),
    ],
)
def test_binary_frames_need_not_be_square(encode):
    frames = make_frames(1, (6, 5, 13))
    assert read_rows(encode(frames)) == list_hits(frames)
    assert read_rows(encode(frames[1])) == list_hits(frames[1:2])


def test_planes_that_tifffile_makes_of_three_frames_are_frames():
    frames = make_frames(0)[:3].astype(np.uint16)
    assert read_rows(encode_tiff(frames, photometric="rgb", planarconfig="separate")) == list_hits(frames)


@pytest.mark.parametrize("encode", [encode_dense, encode_npy, encode_tiff])
def test_only_values_above_zero_are_hits(encode):
    frame = np.zeros((1, 5, 5))
    assert read_rows(encode(frame)) == []
    frame[0, 2, :3] = -1, np.nan, 0.5
    assert read_rows(encode(frame)) == [(0, 2, 2, 0.5)]


@pytest.mark.parametrize("encode", [encode_dense, encode_sparse, encode_npy, encode_tiff])
def test_frames_are_counted_through_files(encode):
    frames = make_frames(0)
    assert read_rows(encode(frames), encode(frames)) == list_hits([*frames, *frames])
    events = {row[0] for row in read_rows(encode(frames[1:2]), encode(frames[1:2]), separate_files=True)}
    assert events == {0, 10**12}


@pytest.mark.parametrize(
    "header",
    [
        "Run report\n\ny x tot",
        "# gain: high\ny x tot\npx px ns",
        "row col tot",
        "# y x value",
        "y [px]\tx [px]\ttot",
        '"y" "x" "adc"',
    ],
)
def test_header_names_sparse_columns(header):
    assert read_rows(f"{header}\n7 3 30\n# frame 1\n8 4 20\n".encode()) == [(0, 3, 7, 30), (1, 4, 8, 20)]


@pytest.mark.parametrize(
    ("name", "encode"),
    [("a.pmf", encode_dense), ("a.pmf", encode_sparse), ("a.clog", encode_clog), ("a.tif", encode_tiff)],
)
def test_extension_selects_format_and_frames_stay_apart(tmp_path, name, encode):
    frames = np.zeros((2, 8, 8), np.uint16)
    frames[:, 3, 4:6] = 5
    (tmp_path / name).write_bytes(encode(frames))
    clusters = hitmill.cluster(tmp_path / name).clusters.select(["event", "x", "y", "charge"])
    assert clusters.to_pylist() == [{"event": event, "x": 4.5, "y": 3, "charge": 10} for event in (0, 1)]


@pytest.mark.parametrize("data", [b"#\n#\n", b"x y value\n#\n", b"\n"])
def test_sparse_frames_can_all_be_empty(data):
    assert read_rows(data) == []


def test_clog_pixel_can_have_time():
    data = b"Frame 2 (27.9, 0.0 s)\n[214, 195, 43.5, 0] [215,  195, 20.25, 7.8125]\n"
    empty_frames = b"Frame 0 (0.0, 0.0 s)" + b"\n" * 200
    assert read_rows(empty_frames + data, format="clog") == [
        (2, 214, 195, 43.5, 0),
        (2, 215, 195, 20.25, 7.8125),
    ]


def test_appended_clog_measurement_needs_separate_files():
    log = b"Frame 1 (0, 1 s)\n[1,2,3]\n"
    for files in [log + log], [log, log]:
        with pytest.raises(hitmill.InputError, match="follows frame 1, so two measurements would be merged"):
            read_rows(*files, format="clog")
        assert read_rows(*files, format="clog", separate_files=True) == [(1, 1, 2, 3), (10**12 + 1, 1, 2, 3)]


ROW = b"0 0 1 0\n"
FRAME_LINE = b"Frame 1 (0, 1 s)\n"
STACK = encode_tiff(np.ones((6, 8, 8), np.uint8))
INVALID_FILES = [
    ("frames", ROW * 30, "4 columns ends after 2 rows"),
    ("frames", ROW * 2 + b"#\n" + ROW * 2, "line 3 .* not square"),
    ("frames", ROW * 30 + b"0 0 1\n", "line 31 .* expected 4 values, found 3"),
    ("frames", ROW * 30 + b"0 0 x1 0\n" + ROW, "line 31 .* 'x1' is not a number"),
    ("frames", b"1 2 3\n4 5", "line 2 .* expected 3 values"),
    ("frames", b"1 2 3\n#DIV/0! 5 6\n", "line 2 .* is not a number"),
    ("frames", b"0,,1,0\n" * 4, "expected 4 values, found 3"),
    ("frames", b"no data\n", "no row of numbers"),
    ("frames", b"1.5 2 3\n", "not a whole number|not an integer"),
    ("frames", b"1\t2\t1,234\n", "`decimal`"),
    ("frames", b"1795 30\n", "pixel indices"),
    ("frames", b"event x y\n1 2 3\n", "has 'event'"),
    ("frames", bytes(512), "binary data"),
    ("frames", encode_npy(np.ones(5)), r"shape \(5,\)"),
    ("frames", encode_npy(np.ones((5, 5)))[:-1], "truncated"),
    ("frames", encode_npy(np.full((2, 2), None)), "found object"),
    ("frames", encode_tiff(np.ones((8, 8, 3), np.uint8), photometric="rgb"), "greyscale"),
    ("frames", STACK[: len(STACK) // 2], "truncated"),
    ("clog", b"[1, 2, 3]\n", "line 1 .* before the first pixel"),
    ("clog", FRAME_LINE + b"[1, 2, 3]\n[1, 2, 3", "line 3 .* truncated"),
    ("clog", FRAME_LINE + b"[1, 2, 3]\n[1, 2] [1, 2, 3, 4]\n", "line 3 .* 3 numbers"),
    ("clog", FRAME_LINE + b"[1, 2, 3]\n4 5 6\n", "line 3 .* 3 numbers"),
    ("clog", b"Frame 1 (0, 1 s) [1, 2, 3]\n", "line 1 .* 3 numbers"),
    ("clog", FRAME_LINE + b"Frame x\n", "line 2 .* expected 'Frame N"),
    ("clog", FRAME_LINE + b"Fra", "line 2 .* expected 'Frame N"),
]


@pytest.mark.parametrize(("format", "data", "message"), INVALID_FILES, ids=range(len(INVALID_FILES)))
def test_invalid_file_is_rejected(format, data, message):
    with pytest.raises(hitmill.InputError, match=message):
        read_rows(data, format=format)


def test_tiff_with_missing_strips_is_rejected():
    stream = io.BytesIO(encode_tiff(np.ones((8, 8), np.uint8), compression="zlib", rowsperstrip=4))
    with tifffile.TiffFile(stream) as tiff:
        tiff.pages[0].tags["ImageLength"].overwrite(100)
    with pytest.raises(hitmill.InputError, match="page 0 are incomplete"):
        read_rows(stream.getvalue())


def test_line_above_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(tokens, "MAX_LINE_BYTES", 1000)
    with pytest.raises(hitmill.InputError, match="limit of 1000 bytes"):
        read_rows(b"0 " * 2000)


def test_uploaded_tiff_that_unpacks_beyond_limit_is_rejected(monkeypatch):
    monkeypatch.setattr("hitmill.readers.files.UNPACKED_FLOOR", 0)
    with pytest.raises(hitmill.InputError, match="unpacks to more than"):
        read_rows(encode_tiff(np.zeros((2000, 2000), np.uint8), compression="zlib"))
