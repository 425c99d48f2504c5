"""However a picture was saved, it gives the same pixels."""

import contextlib
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.images.pictures import write_deep_png
from tfmgpu.data.images import decoding
from tfmgpu.data.images.depth import Scale

COLOUR = np.zeros((32, 48, 3), np.uint8)
COLOUR[:16, :16], COLOUR[:16, 16:], COLOUR[16:] = (204, 51, 51), (51, 153, 51), (51, 51, 153)
GREY = COLOUR[..., 0]


def read(path, own_reader=None, scale=None):
    (result,) = decoding.read_all([path], own_reader, scale)
    return result


def assert_shows(pixels, expected, tolerance=0.0):
    expected = np.atleast_3d(expected)
    assert pixels.dtype == np.uint8 and pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean() <= tolerance


@pytest.mark.parametrize(
    "form, modes",
    {
        "JPEG": "L RGB CMYK",
        "PNG": "L LA P RGB RGBA",
        "BMP": "L P RGB RGBA",
        "GIF": "L P",
        "TIFF": "L LA P RGB RGBA CMYK YCbCr",
        "WEBP": "RGB RGBA",
    }.items(),
)
def test_every_format_and_mode_is_decoded_by_content(form, modes, tmp_path):
    for mode in modes.split():
        expected = GREY if mode.startswith("L") else COLOUR
        options = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}.get(form, {})
        Image.fromarray(expected).convert(mode).save(tmp_path / "misnamed.txt", form, **options)
        lossy = form == "JPEG" or mode == "YCbCr"
        assert_shows(read(tmp_path / "misnamed.txt"), expected, 3 * lossy)


@pytest.mark.parametrize("name, dtype", [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")])
def test_sixteen_bits_are_scaled_not_clipped(name, dtype, tmp_path):
    Image.fromarray((GREY.astype(np.uint16) * 257).astype(dtype)).save(tmp_path / name)
    assert_shows(read(tmp_path / name), GREY)


@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize("picture", [GREY, COLOUR], ids=["grey", "colour"])
def test_sixteen_bits_are_scaled_by_a_range_with_any_channels(picture, has_alpha, tmp_path):
    values, expected = 1000 + 3 * np.atleast_3d(picture).astype(np.uint16), picture.copy()
    if has_alpha:
        values = np.dstack([values, np.full_like(GREY, 65535, np.uint16)])
        values[0, :, -1], expected[0] = 0, 255
    write_deep_png(tmp_path / "a.png", values)
    assert_shows(read(tmp_path / "a.png", scale=Scale([1000, 1765])), expected)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [1, 8], ids=["raw", "deflate"])
def test_a_colour_tiff_keeps_its_sixteen_bits(order, compression, tmp_path):
    data = (3 * COLOUR.astype(np.uint16)).astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if compression == 8 else data
    tags = {256: 48, 257: 32, 258: 16, 259: compression, 262: 2, 273: 110, 277: 3, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, n, 0) for tag, n in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    (tmp_path / "a.tif").write_bytes(header + entries + bytes(4) + data)
    assert_shows(read(tmp_path / "a.tif", scale=Scale([0, 765])), COLOUR)


def write_planar_tiff(path, values, order, compression):
    planes = [values[..., n].astype(f"{order}u2").tobytes() for n in range(3)]
    planes = [zlib.compress(plane) if compression == 8 else plane for plane in planes]
    sizes = list(map(len, planes))
    tags = {256: 48, 257: 32, 258: 16, 259: compression, 262: 2, 273: 122, 277: 3, 279: 134, 284: 2}
    entries = b"".join(
        struct.pack(f"{order}HHII", tag, 4, 3 if tag in (273, 279) else 1, n)
        for tag, n in tags.items()
    )
    strips = struct.pack(f"{order}6I", *np.cumsum([146, *sizes[:2]]), *sizes)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    path.write_bytes(header + entries + bytes(4) + strips + b"".join(planes))


@pytest.mark.parametrize("order", "<>")
def test_a_tiff_may_store_its_sixteen_bit_colours_in_planes(order, tmp_path):
    write_planar_tiff(path := tmp_path / "a.tif", 3 * COLOUR.astype(int), order, 1)
    assert_shows(read(path, scale=Scale([0, 765])), COLOUR)
    write_planar_tiff(path, 256 * COLOUR.astype(int), order, 8)
    assert_shows(read(path), COLOUR)


def test_a_colour_ppm_keeps_its_sixteen_bits(tmp_path):
    data = (3 * COLOUR.astype(int)).astype(">u2").tobytes()
    (tmp_path / "a.ppm").write_bytes(b"P6 48 32 65535\n" + data)
    assert_shows(read(tmp_path / "a.ppm", scale=Scale([0, 765])), COLOUR)


def test_a_large_image_is_reduced_in_strips_just_as_it_would_be_whole(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1800, 3), np.uint8))
    image.save(tmp_path / "a.bmp")
    assert_shows(read(tmp_path / "a.bmp"), np.asarray(image.resize((384, 256), Image.BILINEAR)))


@pytest.mark.parametrize("room, most", [(0.5, 1), (2, 2)])
def test_threads_decode_only_as_many_images_as_fit_in_memory(room, most, tmp_path, monkeypatch):
    Image.fromarray(COLOUR).save(tmp_path / "a.png")
    crowd, inside, counts = threading.Barrier(most + 1), [], []

    def waits_for_others(*_):
        inside.append(None)
        with contextlib.suppress(threading.BrokenBarrierError):
            crowd.wait(0.3)
        counts.append(len(inside))
        inside.pop()

    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.setattr(decoding, "_DECODING_BYTES", room * 4 * GREY.size)
    monkeypatch.setattr(decoding, "to_pixels", waits_for_others)
    list(decoding.read_all([tmp_path / "a.png"] * 8))
    assert len(counts) == 8 and max(counts) <= most


def test_what_is_transparent_is_white(tmp_path):
    hidden = (COLOUR[0, 0] == COLOUR).all(-1)
    Image.fromarray(np.dstack([COLOUR, ~hidden * np.uint8(255)])).save(tmp_path / "alpha.png")
    palette = Image.fromarray(COLOUR).convert("P")
    palette.save(tmp_path / "palette.gif", transparency=palette.getpixel((0, 0)))
    for path in tmp_path.iterdir():
        assert_shows(read(path), np.where(hidden[..., None], 255, COLOUR))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation_is_undone(suffix, tmp_path):
    as_stored = {2: COLOUR[:, ::-1], 3: np.rot90(COLOUR, 2), 6: np.rot90(COLOUR)}
    for orientation, pixels in (as_stored | {8: np.rot90(COLOUR, -1)}).items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(pixels).save(tmp_path / f"a.{suffix}", exif=exif, quality=95)
        assert_shows(read(tmp_path / f"a.{suffix}"), COLOUR, 4)


def test_a_large_photograph_is_reduced_whole(tmp_path):
    Image.fromarray(COLOUR).resize((2400, 1600), Image.NEAREST).save(tmp_path / "a.jpg")
    assert read(tmp_path / "a.jpg").shape == (256, 384, 3)
    assert_shows(decoding.fit(read(tmp_path / "a.jpg"), COLOUR.shape), COLOUR, 3)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_too_many_pixels_are_refused_by_the_header(side, tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    checked = header + struct.pack(">I", zlib.crc32(header))
    (tmp_path / "a.png").write_bytes(content[:12] + checked + content[33:])
    assert "more than 120,000,000 pixels" in str(read(tmp_path / "a.png"))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP"])
def test_a_file_that_is_cut_short_gives_the_whole_picture_or_a_reason(form, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "a"
    Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(path, form)
    content, whole = path.read_bytes(), read(path)
    for length in [0, *rng.integers(1, len(content), 20)]:
        path.write_bytes(content[:length])
        result = read(path)
        assert isinstance(result, decoding.Unreadable) or np.array_equal(result, whole)


def test_what_a_read_function_may_return(tmp_path):
    (path := tmp_path / "a").touch()
    for image in (GREY, GREY / 255, GREY * np.uint16(257), Image.fromarray(GREY)):
        assert_shows(read(path, lambda _, image=image: image), GREY)
    bands = np.dstack([COLOUR, GREY, GREY])
    assert_shows(decoding.fit(read(path, lambda _: bands), (16, 24, 5)), bands[::2, ::2], 4)
    for image in (GREY * 1.0, GREY.astype(int), GREY * np.nan):
        assert "floats from 0 to 1" in str(read(path, lambda _, image=image: image))
    assert "its shape is ()" in str(read(path, lambda _: None))
