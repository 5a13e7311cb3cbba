import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from PIL import Image

from capflow.cli.show import show
from capflow.coco.api import COCO
from capflow.errors import DataError, UsageError

GREY = (90, 90, 90)
POSE = {"image_id": 0, "category_id": 1, "keypoints": [20, 50, 2, 100, 50, 1, 60, 90, 0]}


@pytest.fixture
def picture():
    return Image.new("RGB", (120, 100), GREY)


@pytest.fixture
def coco(scene, write):
    scene["categories"][0]["skeleton"] = [[1, 2], [2, 3], [3, 9]]
    return COCO(write(scene))


def test_masks_are_translucent_and_the_picture_is_left_alone(coco, picture):
    drawn = coco.draw(picture, [10])
    assert drawn.getpixel((50, 60)) not in (GREY, coco.draw(picture.point(lambda _: 0), [10]).getpixel((50, 60)))
    assert drawn.getpixel((100, 60)) == picture.getpixel((50, 60)) == GREY
    assert (np.asarray(drawn)[17:29, 22:40].max(axis=2) < 60).any(), "the name stands above the box"


def test_run_lengths_and_a_picture_of_another_size(coco, picture):
    drawn = coco.draw(np.asarray(picture.resize((240, 200))), coco.imgToAnns[7])
    assert drawn.size == (240, 200)
    assert drawn.getpixel((15, 150)) != GREY == drawn.getpixel((30, 150))


@pytest.mark.parametrize("skeleton", [[[1, 2], [2, 3], [3, 9]], [[0, 1], [1, 2]]])
def test_bones_join_labelled_points_and_hidden_ones_differ(scene, write, picture, skeleton):
    scene["categories"][0]["skeleton"] = skeleton
    drawn = COCO(write(scene)).draw(picture, [POSE])
    assert drawn.getpixel((60, 50)) != GREY == drawn.getpixel((80, 70)) == drawn.getpixel((60, 90))
    assert (drawn.getpixel((20, 50)), drawn.getpixel((100, 50))) == ((255, 255, 255), (0, 0, 0))
    assert COCO(write(scene)).draw(picture, [{**POSE, "iscrowd": 1}]).getpixel((60, 50)) == GREY


def test_a_picture_from_a_batch_and_a_category_from_a_model(coco, picture):
    record = coco.anns[10] | {"category_id": np.array(1)}
    assert coco.draw(np.asarray(picture).transpose(2, 0, 1), [record]) == coco.draw(picture, [10])
    with pytest.raises(UsageError, match="uint8 RGB"):
        coco.draw(np.zeros((8, 8, 3)), [10])


def test_a_png_with_a_broken_chunk_is_a_fault_in_the_data(coco, tmp_path):
    path = tmp_path / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)).save(path)
    path.write_bytes(b"\0\0\0\0".join(path.read_bytes().rsplit(b"IDAT", 1)))
    with pytest.raises(DataError, match="broken-image"):
        coco.draw(path, [10])


def test_captions_go_below(coco, picture):
    short, long = (coco.draw(picture, [{"image_id": 0, "caption": "A dog\n" * count}]) for count in (1, 40))
    assert picture.height < short.height < long.height
    assert short.crop((0, 0, *picture.size)).tobytes() == picture.tobytes()


def test_odd_records_are_drawn_as_far_as_they_go(coco, picture):
    odd = [{"bbox": [90, 90, -30, -30]}, {"bbox": None, "keypoints": [1]}, {"bbox": [0, 1e30, "x", 1]}]
    assert coco.draw(picture, odd).getpixel((60, 75)) != GREY


@pytest.mark.parametrize("stored", [(100, 120), (120, 100)])
def test_orientation_follows_the_stated_size(coco, tmp_path, stored):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", stored).save(tmp_path / "turned.jpg", exif=exif)
    assert coco.draw(tmp_path / "turned.jpg", [10]).size == (120, 100)


def test_real_drawings_cover_the_masks(real_data):
    coco = COCO(real_data / "coco/tiny_coco/annotations/instances_val2017.json")
    for ann in coco.loadAnns(coco.getAnnIds(areaRng=[5000, 1e9]))[:15] + coco.loadAnns(coco.getAnnIds(iscrowd=1)):
        mask = coco.annToMask(ann).astype(bool)
        painted = np.asarray(coco.draw(np.zeros(mask.shape, np.uint8), [{**ann, "bbox": None}])).any(axis=2)
        assert painted[mask].mean() > 0.95
        assert painted[~mask].mean() < 0.05


def test_show_anns_draws_on_the_current_axes(coco, picture, capsys):
    matplotlib.use("agg")
    figure, axes = pyplot.subplots()
    axes.imshow(picture)
    coco.showAnns([*coco.loadAnns([10, 11]), POSE], draw_bbox=True)
    coco.showAnns([{"caption": "A \x1b[2Jdog."}])
    assert (len(axes.patches), len(axes.images), len(axes.lines)) == (3, 2, 3)
    assert capsys.readouterr().out == "A \\x1b[2Jdog.\n"
    pyplot.close(figure)


def test_the_show_command(coco, picture, tmp_path, capsys):
    picture.save(tmp_path / "b.png")
    file, output = tmp_path / "instances.json", tmp_path / "new/out.png"
    show(file, "0", tmp_path, output)
    assert Image.open(output).tobytes() == coco.draw(picture, [10, 12]).tobytes()
    assert "b.png with 2 annotations" in capsys.readouterr().out

    (tmp_path / "c.png").write_text("not a picture")
    for arguments, fault, message in [
        (("5", tmp_path, output), UsageError, "its ids begin 7, 0, 3"),
        (("7", tmp_path, output), DataError, "missing-image.*--images"),
        (("3", tmp_path, output), DataError, "broken-image"),
        (("0", tmp_path, tmp_path / "b.png"), UsageError, "the picture itself"),
        (("0", tmp_path, file), UsageError, r"end it in \.png"),
    ]:
        with pytest.raises(fault, match=message):
            show(file, *arguments)
