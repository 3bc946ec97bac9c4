"""Pictures as scanners save them, read by the commands and by the captions example."""

import runpy

import numpy as np
import pytest
from PIL import Image

from hfaccel.cli.prompts import read_images
from tests.helpers.processes import ROOT

CAPTIONS = str(ROOT / "examples" / "captions.py")


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_scans_of_16_bits_keep_their_greys(suffix, tmp_path):
    file = tmp_path / f"scan.{suffix}"
    Image.fromarray(np.array([[0, 257 * 40, 65535]], np.uint16)).save(file)
    ((_, page),) = runpy.run_path(CAPTIONS)["pages_of"]([file], None)
    for picture in (page, *read_images([file])):
        assert np.array(picture)[0, :, 0].tolist() == [0, 40, 255]


def test_the_captions_example_reads_every_page(tmp_path):
    first, *others = (Image.new("L", (4, 4), grey) for grey in (10, 20, 30))
    first.save(file := tmp_path / "fax.tiff", save_all=True, append_images=others)
    pages = runpy.run_path(CAPTIONS)["pages_of"]([file], None)
    seen = [(place["page"], page.getpixel((0, 0))[0]) for place, page in pages]
    assert seen == [(1, 10), (2, 20), (3, 30)]
