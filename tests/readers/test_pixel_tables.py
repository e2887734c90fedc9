"""Masks and calibrations in each of their forms."""

import numpy as np
import pytest
import tifffile

import hitmill
from hitmill.readers import Upload, open_hits, read_calibration, read_mask, read_table
from hitmill.schemas.pixel import PixelSettings
from support.files import to_lists

CONSTANTS = ("gain", "offset", "a", "b", "c", "t")
IMAGE_WRITERS = {
    "image.txt": np.savetxt,
    "image.pmf": lambda path, image: np.savetxt(path, image, "%g", "\t"),
    "image.csv": lambda path, image: np.savetxt(path, image, "%g", ",", header="run 7"),
    "image.txt.gz": np.savetxt,
    "image.npy": np.save,
    "image.tiff": tifffile.imwrite,
}


def read_mask_pixels(source, **settings):
    return to_lists(read_mask(source, PixelSettings(**settings)).pixels)


def read_constants(source):
    return read_calibration(source, PixelSettings(), CONSTANTS)


def make_image_source(tmp_path, form, image):
    if form in IMAGE_WRITERS:
        IMAGE_WRITERS[form](tmp_path / form, image)
        return tmp_path / form
    return image if form == "array" else image.tolist()


@pytest.mark.parametrize(
    "mask",
    [
        [(1, 2), (3, 4)],
        np.array([[1, 2], [3, 4]]),
        {"Column": [1, 3], "row": [2, 4], "hits": [9, 9]},
        {"col": [1, 7, 3], "row": [2, 7, 4], "trim": [5, 5, 5], "Masked": [True, False, True]},
        Upload(b"1 2\n3 4\n"),
        Upload(b",x,y\n0,1,2\n1,3,4\n"),
    ],
)
def test_mask_table_is_read_by_name_or_position(mask):
    assert read_mask_pixels(mask) == read_mask_pixels(read_table(mask)) == {"x": [1, 3], "y": [2, 4]}


def test_mask_may_be_empty_or_have_modules_or_strips():
    assert read_mask_pixels([]) == {"x": [], "y": []}
    assert read_mask_pixels([(1, 2, 2**63 + 1)]) == {"x": [1], "y": [2], "module": [2**63 + 1]}
    assert read_mask_pixels({"strip": [4]}, columns="x=strip,y=") == {"x": [4], "y": [0]}


@pytest.mark.parametrize("form", [*IMAGE_WRITERS, "array", "lists"])
def test_mask_image_is_indexed_by_y_then_x(tmp_path, form):
    image = np.zeros((3, 9), np.int16)
    image[0, 8], image[2, 1] = 1, -3
    assert read_mask_pixels(make_image_source(tmp_path, form, image)) == {"x": [8, 1], "y": [0, 2]}


def test_narrow_boolean_array_is_an_image():
    assert read_mask_pixels(np.array([[False, True], [False, False]])) == {"x": [1], "y": [0]}


def test_corryvreckan_mask_lists_pixels_columns_and_rows():
    mask = read_mask(
        Upload(b"\xef\xbb\xbf# noisy\r\np\t4\t7\r\n\r\nc 100\r\nr 0  # edge\r\n"), PixelSettings()
    )
    assert list(map(to_lists, mask)) == [{"x": [4], "y": [7]}, {"x": [100]}, {"y": [0]}]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([(1, 2), (3,)], "lengths 1 to 2"),
        ({"x": [1]}, "no column is named y"),
        ([(1, 0.5)], "row 0: 0.5"),
        ([(1,), (2,)], "no column is named x, y"),
        ({"x": [1], "y": [1], "device": [0]}, "unknown columns 'device'"),
        ({"x": [1], "y": [1], "mask": [None]}, "'mask', row 0: the value is missing"),
        (Upload(b"1 2 900\n"), "no header"),
        (Upload(b"3 7 9 0 0\n4 7 8 1 0\n"), "neither coordinates"),
        (Upload(b"p 1 2\np 3\n"), r"line 2 \('p 3'\)"),
    ],
)
def test_invalid_mask_error_names_the_cause(mask, message):
    with pytest.raises(hitmill.InputError, match=f"^mask: .*{message}"):
        read_mask_pixels(mask)


@pytest.mark.parametrize("form", [*IMAGE_WRITERS, "array", "lists"])
def test_calibration_images_become_one_row_per_pixel(tmp_path, form):
    gain = np.array([[np.nan, 2.5, 3], [4, 5, 6]])
    table = read_constants({"gain": make_image_source(tmp_path, form, gain), "offset": -1})
    assert len(table["x"]) == 6
    np.testing.assert_equal(table["gain"], gain[table["y"], table["x"]])
    assert table["offset"].tolist() == [-1] * 6


@pytest.mark.parametrize(
    "calibration",
    [{"gain": 2, "offset": 0.5}, {"gain": [2], "offset": [0.5]}, Upload(b"gain;offset\n2;0,5\n")],
)
def test_calibration_may_have_one_row_for_all_pixels(calibration):
    assert to_lists(read_constants(calibration)) == {"gain": [2], "offset": [0.5]}


def test_blank_calibration_cells_are_nan():
    np.testing.assert_equal(
        read_constants(Upload(b"x;y;gain\n1;1;\n2;1;0,5\n3;1;NA\n"))["gain"], [np.nan, 0.5, np.nan]
    )


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ({"x": [1], "y": [1], "gain": [1], "pedestal": [1]}, "unknown columns 'pedestal'"),
        ({"gain": np.ones((2, 2)), "pedestal": 1}, "unknown columns 'pedestal'"),
        ({"gain": [1, 2]}, "2 rows and no x and y"),
        ({"x": [1], "gain": [1]}, "no column is named y"),
        ({"gain": np.ones((2, 2)), "offset": np.ones((2, 3))}, "one shape"),
        ({"gain": Upload(b"x,y\n1,2\n")}, "'gain': .*matrix of numbers"),
        (Upload(b"1 2 3 4\n5 6 7 8\n"), "mapping from each constant's name"),
    ],
)
def test_invalid_calibration_error_names_the_cause(calibration, message):
    with pytest.raises(hitmill.InputError, match=f"^calibration: .*{message}"):
        read_constants(calibration)


def test_text_modules_get_the_codes_of_the_hits():
    hits = open_hits({"module": ["A", "B"], "x": [1, 1], "y": [1, 1]}, {})
    mask = read_mask({"module": ["C", "B"], "x": [1, 1], "y": [1, 1]}, hits.settings, hits.categories)
    assert mask.pixels["module"].tolist() == [2, 1]
    later = open_hits({"module": ["D", "C"], "x": [1, 1], "y": [1, 1]}, {}, categories=hits.categories)
    assert later.columns["module"].tolist() == [3, 2]
