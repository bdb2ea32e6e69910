import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from otx_opt import InputError, LabelSchemaEntity, Preprocessing, Subset
from otx_opt.data.images import image_size, open_picture
from otx_opt.data.loader import View
from otx_opt.data.splits import make_splits
from otx_opt.data.transform import normalize, to_pixels
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.common.labels import read_labels
from tests.support import tiny

read = ClassificationTask.read_dataset
GRADIENT = Image.fromarray(np.add.outer(np.arange(30) * 4, np.arange(50) * 2).astype(np.uint8))


def splits(dataset, seed=0):
    return make_splits(dataset, seed, lambda items, _: items)


def content(dataset):
    return sorted((item.subset, dataset.label_schema.names[item.target], item.media.stem) for item in dataset)


@pytest.fixture
def folder(tmp_path):
    return tiny.write_dataset(tmp_path / "data", {"train": 5, "val": 2})


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("LA", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "JPG"), ("RGB", "webp")]
)
def test_image_modes(tmp_path, mode, suffix):
    GRADIENT.convert(mode).save(tmp_path / f"a.{suffix}", quality=98)
    np.testing.assert_allclose(
        open_picture(tmp_path / f"a.{suffix}"), np.asarray(GRADIENT.convert("RGB"), float), atol=4
    )


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_16_bit_images_are_scaled_not_clipped(tmp_path, suffix):
    Image.fromarray(np.asarray(GRADIENT).astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(open_picture(tmp_path / f"a.{suffix}"), GRADIENT.convert("RGB"))


def test_exif_rotation_is_undone(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    GRADIENT.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif, quality=98)
    np.testing.assert_allclose(open_picture(tmp_path / "a.jpg"), np.asarray(GRADIENT.convert("RGB"), float), atol=4)


@given(st.integers(20, 150), st.integers(20, 150), st.sampled_from([0.875, 0.95, 1.0]))
def test_preprocessing_matches_timm(width, height, crop_pct):
    from timm.data import create_transform

    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (height, width, 3), np.uint8))
    ours = Preprocessing(input_size=(48, 48), crop_pct=crop_pct, interpolation="bicubic")
    expected = create_transform(48, crop_pct=crop_pct, interpolation="bicubic")(image)
    np.testing.assert_allclose(normalize(to_pixels(image, ours), ours), expected, atol=1e-5)


def test_a_view_shows_the_same_crop_at_any_size(folder):
    item = read(folder)[0]
    GRADIENT.save(item.media)
    view = View(item, (1, 2), smallest_area=0.3, flip=True)
    small, large = (view.render(Preprocessing(input_size=(side, side))) for side in (16, 32))
    np.testing.assert_allclose(large.reshape(3, 16, 2, 16, 2).mean((2, 4)), small, atol=0.04)


def test_folders_as_people_keep_them(folder):
    expected = content(read(folder))
    (folder / "val").rename(folder / "Validation")
    (folder / "Validation/green").rename(folder / "Validation/Green")
    (folder / "Validation/красный").rename(folder / "Validation" / unicodedata.normalize("NFD", "красный"))
    (folder / "train/green/0.png").rename(folder / "train/green/0.PNG")
    (folder / "train/.ipynb_checkpoints").mkdir()
    (folder / "__MACOSX").mkdir()
    for litter in (".DS_Store", "train/.DS_Store", "train/green/._0.png", "train/green/Thumbs.db"):
        (folder / litter).write_bytes(b"\0")
    assert content(read(folder)) == expected
    assert read(folder).notes == []


def test_files_that_are_passed_over_are_named(folder):
    (folder / "train/green/photo.heic").write_bytes(b"\0")
    assert "photo.heic" in read(folder).notes[0]


def test_lists_give_the_same_as_folders(folder):
    dataset = read(folder)
    for subset, name in ((Subset.TRAINING, "train.txt"), (Subset.VALIDATION, "val.txt")):
        lines = [f"{item.media.relative_to(folder)}\t{item.target} " for item in dataset.get_subset(subset)]
        (folder / name).write_text("\r\n\r\n".join(lines).replace("/", "\\"), encoding="utf-8-sig")
    assert read(folder).in_model_order
    assert content(read(folder)) == content(dataset)


@pytest.mark.parametrize(
    ("line", "message"), [("train/green/9.png 1", r"not under .*9\.png \(line 1\)"), ("train/green/0.png", "line 1")]
)
def test_bad_list_lines_are_named(folder, line, message):
    for name in ("train.txt", "val.txt"):
        (folder / name).write_text(line)
    with pytest.raises(InputError, match=message):
        read(folder)


def test_class_without_a_folder_shifts_nothing(folder, tmp_path):
    (tmp_path / "labels.txt").write_text("красный, red\ngreen tea\nBlue Sky the sky\n\ngreen\n", encoding="utf-8")
    dataset = read(folder, tmp_path / "labels.txt")
    assert dataset.label_schema.names == ["красный", "green tea", "blue sky", "green"]
    assert {item.media.parent.name: item.target for item in dataset} == {"красный": 0, "blue sky": 2, "green": 3}


@given(
    st.lists(st.text("abcé1", min_size=1, max_size=5), min_size=2, max_size=6, unique=True),
    st.sampled_from([" ", "\xa0", "\t", ",", ": ", ";"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_label_files_with_descriptions(tmp_path_factory, names, separator, line_end):
    path = tmp_path_factory.mktemp("labels") / "labels.txt"
    path.write_bytes(line_end.join(f"{name}{separator}the thing, described" for name in names).encode())
    assert read_labels(path, names[1:]).names == names


def test_the_models_own_names_set_the_order(folder):
    known = LabelSchemaEntity.from_labels(["green", "other", "красный", "blue_sky"])
    matched = ClassificationTask.match_labels(read(folder), known, 4)
    assert {item.media.parent.name: item.target for item in matched} == {"green": 0, "красный": 2, "blue sky": 3}


def test_class_counts_that_differ(folder):
    with pytest.raises(InputError, match="has 3 classes .* the model has 5"):  # noqa: RUF043
        ClassificationTask.match_labels(read(folder), None, 5)


def test_empty_split(folder):
    shutil.rmtree(folder / "val")
    (folder / "val/green").mkdir(parents=True)
    with pytest.raises(InputError, match="val holds no images"):
        read(folder)


def test_two_validation_folders_are_ambiguous(folder):
    shutil.copytree(folder / "val", folder / "valid")
    with pytest.raises(InputError, match="both the validation split"):
        read(folder)


def test_truncated_image_is_named(folder):
    path = folder / "train/green/3.png"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"green/3\.png"):
        splits(read(folder))


def test_training_copies_of_validation_images_are_left_out(folder):
    Image.open(folder / "val/green/0.png").save(folder / "train/green/copy.bmp")
    made = splits(read(folder))
    assert (made.duplicates_left_out, len(made.train)) == (1, 15)
    assert "copy" not in [item.media.stem for item in made.train]


def test_set_aside_split_is_seeded_and_stratified(folder):
    dataset = read(folder / "train")
    chosen = [[item.media for item in splits(dataset, seed).validation] for seed in (0, 0, 1)]
    assert chosen[0] == chosen[1] != chosen[2]
    assert sorted(path.parent.name for path in chosen[0]) == tiny.CLASSES
    assert not {item.media for item in splits(dataset).train} & set(chosen[0])


def write_frames(folder, scenes, frames):
    """Each scene is a pattern of its own, and its frames differ by noise and a little light."""
    for scene in scenes:
        pattern = np.kron(np.random.default_rng(scene).uniform(40, 200, (6, 8)), np.ones((8, 8)))
        for frame in frames:
            noise = np.random.default_rng([scene, frame]).normal(frame % 3, 4, pattern.shape)
            (path := folder / str(scene % 2) / f"{scene}-{frame}.jpg").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pattern + noise).astype(np.uint8)).save(path)


def scenes_in(items):
    return {item.media.stem.partition("-")[0] for item in items}


def test_frames_of_one_scene_count_once_and_stay_on_one_side(tmp_path):
    write_frames(tmp_path, range(20), range(6))
    made = splits(read(tmp_path))
    assert (len(made.validation), len(made.independent)) == (24, 4)
    assert not scenes_in(made.train) & scenes_in(made.validation)


def test_a_given_split_that_cuts_through_scenes_is_parted(tmp_path):
    for split, frames in (("train", range(4)), ("val", (4, 5)), ("test", (6,))):
        write_frames(tmp_path / split, range(20), frames)
    made = splits(read(tmp_path))
    assert len(made.independent) == len(scenes_in(made.validation)) >= 8
    assert not scenes_in(made.train) & scenes_in(made.validation + made.test)
    assert not scenes_in(made.test) & scenes_in(made.validation)


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_a_rotated_tiff_has_the_size_that_it_is_read_at(tmp_path, orientation):
    GRADIENT.save(tmp_path / "a.tif", tiffinfo={274: orientation})
    expected = GRADIENT.rotate({3: 180, 6: -90, 8: 90}[orientation], expand=True)
    assert image_size(tmp_path / "a.tif") == expected.size
    np.testing.assert_array_equal(open_picture(tmp_path / "a.tif"), expected.convert("RGB"))


@pytest.mark.parametrize("line", ["{name}\t{index}", "{name} {index}", '"{name}",{index}', "{index}: {name}"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_label_files_own_indices_set_the_order(tmp_path, line, first):
    names = ["zero", "one", "number two"]
    lines = [line.format(name=name, index=first + names.index(name)) for name in sorted(names)]
    (tmp_path / "classes.txt").write_text("\n".join(lines))
    assert (
        read_labels(tmp_path / "classes.txt", names).names == read_labels(tmp_path / "classes.txt", ()).names == names
    )


def test_numbers_in_names_are_not_indices(tmp_path):
    for names in (["stage 2", "stage 1"], ["gate 1", "bay 0"]):
        (tmp_path / "classes.txt").write_text("\n".join(names))
        assert read_labels(tmp_path / "classes.txt", names).names == names
    (tmp_path / "classes.txt").write_text("0 1\n1 2\n2 0")
    with pytest.raises(InputError, match="either could be the index"):
        read_labels(tmp_path / "classes.txt", ["0", "1", "2"])


def test_dark_16_bit_images_are_not_all_taken_for_one(folder):
    for file in folder.rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(file).convert("L"), np.uint16) // 2).save(file)
    made = splits(read(folder))
    assert (len(made.train), len(made.independent)) == (15, 6)
