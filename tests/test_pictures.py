"""Pictures as people have them. The port must see the pixels that `load_image` sees."""

import io

import numpy as np
import PIL.Image
import pytest

from helpers import PICTURES, assert_refused, png, shallow, stages, texture

# Whole merge groups one way round and the other, so that no resize blurs a difference.
PHOTO = PIL.Image.open(PICTURES / "large.png").crop((0, 0, 84, 56))
ODD = PIL.Image.open(PICTURES / "large.png").crop((0, 0, 83, 57))
NOISE = np.array(texture(56, 84))


def encoded(picture, kind, **options):
    out = io.BytesIO()
    picture.save(out, kind, **options)
    return out.getvalue()


def deep(channels, colour):
    levels = np.random.default_rng(0).integers(0, 65536, (56, 84, channels)) >> np.arange(84)[:, None] % 12
    return png(56, 84, 16, colour, levels.astype(">u2"))


def oriented(kind, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encoded(PHOTO, kind, exif=exif)


def with_alpha(mode):
    picture = PHOTO.convert(mode)
    picture.putalpha(PIL.Image.fromarray(NOISE[..., 0] // 128 * NOISE[..., 1]))
    return picture


CMYK = PIL.Image.merge("CMYK", [*PHOTO.split(), PIL.Image.fromarray(NOISE[..., 0])])
# Adobe's marker ends in the colour transform, and 2 makes a decoder read the channels as YCCK.
YCCK = bytearray(encoded(CMYK, "JPEG"))
YCCK[YCCK.index(b"Adobe") + 11] = 2
PALETTE = PHOTO.convert("P")

GROUPS = {
    "jpeg": {
        **{
            f"{chroma} {progressive}": encoded(ODD, "JPEG", subsampling=chroma, progressive=progressive)
            for chroma in (0, 1, 2)
            for progressive in (False, True)
        },
        "grey": encoded(PHOTO.convert("L"), "JPEG"),
        "cmyk": encoded(CMYK, "JPEG"),
        "ycck": bytes(YCCK),
    },
    "exif": {
        **{f"jpeg {orientation}": oriented("JPEG", orientation) for orientation in range(1, 9)},
        **{kind: oriented(kind, 6) for kind in ("PNG", "WEBP", "TIFF")},
    },
    "png": {
        **{mode: encoded(PHOTO.convert(mode), "PNG") for mode in ("1", "L", "P")},
        **{f"{mode} and alpha": encoded(with_alpha(mode), "PNG") for mode in ("L", "RGB")},
        "palette tRNS": encoded(PALETTE, "PNG", transparency=PALETTE.getpixel((0, 0))),
        "colour tRNS": encoded(PHOTO, "PNG", transparency=PHOTO.getpixel((0, 0))),
        **{f"16-bit {channels}": deep(channels, colour) for channels, colour in ((1, 0), (2, 4), (3, 2), (4, 6))},
    },
    "others": {
        "webp": encoded(ODD, "WEBP"),
        "lossless webp": encoded(with_alpha("RGB"), "WEBP", lossless=True),
        "webp and alpha": encoded(with_alpha("RGB"), "WEBP"),
        "gif": encoded(PALETTE, "GIF"),
        "transparent gif": encoded(PALETTE, "GIF", transparency=PALETTE.getpixel((0, 0))),
        **{f"bmp {mode}": encoded(ODD.convert(mode), "BMP") for mode in ("1", "P", "RGB")},
        "below one patch": encoded(texture(1, 3), "PNG"),
    },
    "tiff": {
        "lzw": encoded(PHOTO, "TIFF", compression="tiff_lzw"),
        "cmyk": encoded(CMYK, "TIFF"),
        **{mode: encoded(PHOTO.convert(mode), "TIFF") for mode in ("1", "L", "P", "RGBA")},
        "16-bit": encoded(PIL.Image.fromarray(NOISE[..., 0].astype(np.uint16) * 2), "TIFF"),
    },
    "animated": {
        kind: encoded(PHOTO, kind, save_all=True, append_images=[PHOTO.rotate(180)]) for kind in ("GIF", "PNG", "WEBP")
    },
}


@pytest.mark.parametrize("group", GROUPS)
def test_the_port_sees_the_references_pixels(parity, tmp_path, group):
    for name, data in GROUPS[group].items():
        (tmp_path / f"{name}.dat").write_bytes(data)
    images = [f"--image={name}.dat" for name in GROUPS[group]]
    # The fault ends the run straight after the pixels, and spares compiling for these sizes.
    result = parity("run", *shallow("qwen2_vl"), *images, "--fault", "patch-channel-order", "--no-diagnosis")
    assert result.code == 1, result
    judged = stages(result)
    assert {name: judged[f"image.{at}.resized"]["status"] for at, name in enumerate(GROUPS[group])} == dict.fromkeys(
        GROUPS[group], "pass"
    ), result
    assert result.stderr.count("its first frame is used") == (3 if group == "animated" else 0)


REFUSED = {
    "empty": (b"", "empty"),
    "text": (b"not a picture at all", "not a picture"),
    "too thin": (encoded(texture(2, 402), "PNG"), "aspect ratio over 200"),
    "too many pixels": (png(60000, 60000, 8, 2, []), "limit is 128000000 pixels"),
    **{
        f"cut {kind}": (encoded(PHOTO, kind)[: len(encoded(PHOTO, kind)) * 3 // 4], "cut off")
        for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
    },
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_bad_picture_is_refused(parity, tmp_path, form):
    (tmp_path / "bad.png").write_bytes(REFUSED[form][0])
    assert_refused(parity("run", *shallow("qwen2_vl"), "--image", "bad.png"), "bad.png", REFUSED[form][1])


@pytest.mark.parametrize("family", ["youtu_vl", "llava", "smolvlm"])
def test_other_families_take_thin_and_tiny_pictures_as_their_references_do(parity, tmp_path, family):
    sizes = [(1, 1), (2, 500), (700, 3)]
    for at, size in enumerate(sizes):
        texture(*size).save(tmp_path / f"{at}.png")
    images = [f"--image={at}.png" for at in range(len(sizes))]
    result = parity("run", *shallow(family), *images, "--fault", "normalise-constants", "--no-diagnosis")
    assert list(stages(result, "pass")) == [f"image.{at}.resized" for at in range(len(sizes))], result
