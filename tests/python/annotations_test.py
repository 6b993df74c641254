"""GeoJSON, COCO, LabelMe and ImageJ ROI files as targets."""

import base64
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import roifile
import shapely
import tifffile
from helpers import Array, command, project, run, scene, script
from PIL import Image, ImageDraw

import tapeline as tl
from tapeline.formats.annotations import read_any
from tapeline.formats.shapes import Drawing, Mask, Shape, polygons

pytestmark = pytest.mark.filterwarnings("ignore::tapeline.TapelineWarning")
SIZE = (32, 32)
NAMES = [f"s{seed}" for seed in range(6)]


def box(left: float, top: float, right: float, bottom: float) -> list[list[float]]:
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def feature(rings: Any, name: str | None = "cell", kind: str = "Polygon", **properties: Any) -> dict[str, Any]:
    properties = {"objectType": "annotation"} | ({"classification": {"name": name}} if name else {}) | properties
    return {"type": "Feature", "geometry": {"type": kind, "coordinates": rings}, "properties": properties}


def save(file: str | Path, content: Any) -> Path:
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(json.dumps(content))
    return Path(file)


def outlined(features: Callable[[str], Any]) -> None:
    """A project, with a GeoJSON file for each case in `outlines`."""
    project(Path())
    for name in NAMES:
        save(f"outlines/{name}.geojson", features(name))


def checked(targets: str = "outlines", **settings: Any) -> dict[str, Any]:
    given = {"data.train.targets": targets, "data.val": 0} | {f"data.{key}": value for key, value in settings.items()}
    return tl.check("config.yaml", given)


def pixels(targets: str = "outlines", **settings: Any) -> dict[str, int]:
    return {entry["name"]: entry["pixels"] for entry in checked(targets, **settings)["classes"]}


def drawn(file: str | Path, size: tuple[int, ...] = SIZE, image: str = "", background: int | None = 0) -> Array:
    """With the classes numbered by their names."""
    contents: Any = read_any(Path(file))
    drawing = contents[image] if image else contents
    mask = Mask(drawing, size, {name: n + 1 for n, name in enumerate(drawing.classes())}, False, background)
    return mask.read([0, 0, 0], [1, *size][-3:]).reshape(size)


def test_polygons_hold_the_centres_that_shapely_says_in_any_region() -> None:
    random, (y, x) = np.random.default_rng(0), np.indices((40, 50)) + 0.5
    for _ in range(30):
        outer, hole = (shapely.MultiPoint(random.uniform(-5, 48, (count, 2))).convex_hull for count in (7, 3))
        parts = shapely.get_parts(outer - hole)
        area = polygons([[ring.coords for ring in shapely.get_rings(part)] for part in parts])
        mask = Mask(Drawing([Shape(area, "a")]), (40, 50), {"a": 1}, False, 0)
        right = shapely.contains_xy(outer - hole, x, y)
        assert np.array_equal(mask.read([0, 0, 0], [1, 40, 50])[0, ..., 0], right)
        assert np.array_equal(mask.read([0, 11, 7], [1, 9, 30])[0, ..., 0], right[11:20, 7:37])


def test_a_region_of_a_slide_needs_no_more_than_itself() -> None:
    slide = Drawing([Shape(polygons([[box(10, 10, 900_000, 900_000)]]), "a")])
    part = Mask(slide, (10**6, 10**6), {"a": 1}, False, 0).read([0, 899_990, 0], [1, 20, 20])
    assert part.sum() == 100


@pytest.mark.parametrize(
    "export",
    [
        lambda shape: [shape | {"id": "PathAnnotationObject", "properties": {"classification": {"name": "a: b"}}}],
        lambda shape: shape | {"properties": {"object_type": "annotation", "classification": {"name": "a: b"}}},
        lambda shape: {
            "type": "FeatureCollection",
            "features": [shape | {"properties": {"objectType": "annotation", "classification": {"names": ["a", "b"]}}}],
        },
    ],
)
def test_qupaths_exports_with_holes_and_parts(export: Callable[[Any], Any]) -> None:
    rings = [[box(2, 2, 12, 12), box(4, 4, 6, 6)], [box(20, 20, 23, 30)]]
    outlined(lambda _: export(feature(rings, kind="MultiPolygon")))
    assert pixels()["a: b"] == 6 * (100 - 4 + 30)


def test_classes_are_numbered_alike_and_reach_results_and_scores() -> None:
    tumour, stroma = feature([box(4, 4, 10, 10)], "tumour"), feature([box(0, 0, 20, 20)], "stroma: ü")
    outlined(lambda name: [tumour] if name == "s0" else [] if name == "s1" else [tumour, stroma])
    assert pixels() == {"background": 6 * 1024 - 4 * 400 - 36, "stroma: ü": 4 * 364, "tumour": 5 * 36}
    command("train", "config.yaml", "data.train.targets=outlines", "--out", "run")
    assert tl.load_config("run/config.yaml")["data"]["classes"] == {"background": 0, "stroma: ü": 1, "tumour": 2}
    assert not tl.verify("run").difference
    model = tl.Predictor("run")
    scores = model.evaluate("images", "outlines")
    model.predict_files("images", "results")
    assert [entry["name"] for entry in scores["classes"]][1:] == ["stroma: ü", "tumour"]
    assert tl.score("results", "outlines")["classes"] == scores["classes"]

    save("outlines/s0.geojson", [feature([box(4, 4, 10, 11)], "tumour")])
    with pytest.raises(tl.InputError, match="data"):
        tl.verify("run")
    save("outlines/s0.geojson", [feature([box(4, 4, 10, 10)], "fat")])
    with pytest.raises(tl.InputError, match="has the class 'fat', which is none of"):
        model.evaluate("images", "outlines")


def test_a_config_picks_and_merges_classes() -> None:
    outlined(lambda _: [feature([box(0, 4 * n, 2 + n, 4 * n + 1)], name) for n, name in enumerate("abc")])
    assert pixels(mask_layers=["c", "a"]) == {"background": 6 * 1018, "c": 24, "a": 12}
    assert pixels(mask_layers=list("abc"), classes={"none": 0, "all": {"values": [1, 2, 3]}})["all"] == 54
    assert pixels(threshold=1)["class 1"] == 54


def test_a_name_is_a_class_only_where_a_shape_has_none() -> None:
    numbered = [feature([box(0, 0, 4, 4)], "2"), feature([box(8, 8, 10, 10)], "1")]
    numbered[0]["properties"]["name"] = "1"
    outlined(lambda _: numbered)
    assert pixels() == {"background": 6 * 1004, "1": 6 * 4, "2": 6 * 16}


def test_a_class_that_holds_others_is_drawn_with_a_value_of_its_own() -> None:
    outlined(lambda _: [feature([box(0, 0, 8, 8)], "tumour"), feature([box(2, 2, 4, 4)], "core")])
    found = pixels(classes={"background": 0, "tumour": {"values": [1, 2]}, "core": 1})
    assert (found["tumour"], found["core"]) == (6 * 64, 6 * 4)


def test_outlines_of_an_unnamed_class_join_unclassified_shapes() -> None:
    outlined(lambda name: [feature([box(0, 0, 4, 4)], "class 1" if name == "s0" else None)])
    assert pixels() == {"background": 6 * 1008, "class 1": 6 * 16}


def test_unclassified_shapes_beside_others_are_a_question() -> None:
    outlined(lambda _: [feature([box(0, 0, 4, 4)]), feature([box(8, 8, 10, 10)], None)])
    asked = command("check", "config.yaml", "data.train.targets=outlines", status=2).stderr
    assert "some shapes have no class" in asked and asked.count("data.mask_layers=") == 2
    assert pixels(mask_layers=["background", "cell"]) == {"background": 6 * 1008, "cell": 96}
    assert pixels(classes=[0, 1])["class 1"] == 120


def test_scribbles_are_a_question_and_then_label_only_what_is_drawn() -> None:
    line = feature([[0, 20.5], [10, 20.5]], "Background", "LineString")
    outlined(lambda _: [feature([box(0, 0, 4, 4)]), line])
    with pytest.raises(tl.InputError, match="data.ignore=0  if only what is drawn"):
        checked()
    assert pixels(ignore=0) == {"background": 6 * 11, "cell": 6 * 16}


def test_each_cell_is_an_object_and_the_annotation_around_them_is_none() -> None:
    cells = [feature([box(4 * n + 2, 2, 4 * n + 6, 8)], objectType="cell") for n in range(3)]
    outlined(lambda _: [feature([box(0, 0, 16, 32)], "tumour"), *cells])
    ids = np.zeros(SIZE, np.uint8)
    ids[2:8, 2:14], ids[20:24, 20:24] = np.arange(12) // 4 + 1, 9
    for name in NAMES:
        Image.fromarray(ids).save(f"masks/{name}.png")
    scores = tl.score("masks", "outlines", task="instances")
    assert (scores["true_objects"], scores["f1"], checked(task="instances")["ignored_share"]) == (18, 1, 0.5)


def test_outlines_beside_masks_take_the_masks_values() -> None:
    project(Path(), {name: (scene(n)[0], 255 * scene(n)[1]) for n, name in enumerate(NAMES)})
    for name in NAMES:
        save(f"outlines/{name}.geojson", [feature([box(0, 0, 4, 4)])])
    validation = {"data.val": {"images": "images", "targets": "outlines"}}
    assert len(tl.check("config.yaml", validation)["classes"]) == 2
    tl.train("config.yaml", out="run")
    assert tl.Predictor("run").evaluate("images", "outlines")["classes"][1]["true_volume"] == 16


def geotiff(file: str, epsg: int = 32632) -> None:
    keys = [1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, epsg]
    tags: Any = [(33550, "d", 3, (2, 2, 0)), (33922, "d", 6, (0, 0, 0, 500_000, 5_200_000, 0)), (34735, "H", 12, keys)]
    tifffile.imwrite(file, scene(0)[0], extratags=tags)


def test_map_coordinates_go_through_a_geotiffs_grid_or_are_refused() -> None:
    project(Path(), {"a": scene(0)})
    on_map = {"type": "Polygon", "coordinates": [box(500_004, 5_199_990, 500_010, 5_199_998)]}
    save("outlines/a.geojson", on_map)
    with pytest.raises(tl.InputError, match="its shapes reach from x = 500004"):
        checked()
    os.remove("images/a.png")
    geotiff("images/a.tif")
    right = np.zeros(SIZE, np.uint8)
    right[1:5, 2:5] = 1
    Image.fromarray(right).save("masks/a.png")
    assert tl.score("masks", "outlines", images="images")["dice"] == 1
    save("outlines/a.geojson", [feature([box(2, 1, 5, 5)])])
    assert tl.score("masks", "outlines", images="images")["dice"] == 1
    save("outlines/a.geojson", on_map | {"crs": {"properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}})
    with pytest.raises(tl.InputError, match="EPSG:32633, but its image in EPSG:32632"):
        checked()
    save("outlines/a.geojson", {"type": "Polygon", "coordinates": [box(9.0001, 26.9, 9.0002, 26.9001)]})
    with pytest.raises(tl.InputError, match="ogr2ogr -t_srs EPSG:32632"):
        checked()


def coco(names: list[str], segmentations: list[Any], **more: Any) -> dict[str, Any]:
    """The first image has no annotations."""
    return {
        "images": [
            {"id": n, "file_name": f"C:\\d\\{name}.png", "height": 32, "width": 32} for n, name in enumerate(names)
        ],
        "annotations": [
            {"image_id": n, "category_id": 5, "segmentation": each} | more
            for n in range(1, len(names))
            for each in segmentations
        ],
        "categories": [{"id": 0, "name": "things"}, {"id": 5, "name": "cell"}],
    }


def test_cocos_polygons_and_both_kinds_of_runs() -> None:
    right = np.zeros(SIZE)
    right[3:30, 2:4], right[0:2, 5] = 1, 1
    polygon = [np.ravel(box(2, 3, 4, 30)).tolist(), np.ravel(box(5, 0, 6, 2)).tolist()]
    for outline in (
        polygon,
        {"size": SIZE, "counts": [67, 27, 5, 27, 34, 2, 862]},
        {"size": SIZE, "counts": "S2k050m0WOli0"},
    ):
        assert np.array_equal(drawn(save("a.json", coco(["a", "b"], [outline])), image="b.png"), right)
    assert not drawn("a.json", image="a.png").any()
    # What pycocotools makes of a polygon.
    outline = [[3.3, 2.1, 27.6, 8.45, 20, 20, 12.9, 33, -2, 14.2]]
    runs = {"size": SIZE, "counts": "98e04M4L3O100O2N1O100O2N100O00N2N3M2O1N2N3M2O1N2O2M2O1Nj4"}
    masks = [
        drawn(save(f"{n}.json", coco(["a", "b"], [each])), image="b.png") for n, each in enumerate([outline, runs])
    ]
    assert np.array_equal(masks[0], masks[1]) and masks[0].sum() == 465


def test_a_coco_file_chooses_its_images_and_crowds_are_no_objects() -> None:
    project(Path())
    content = coco(NAMES[:4], [[np.ravel(box(0, 0, 8, 8)).tolist()]])
    content["annotations"][0]["iscrowd"] = 1
    save("train.json", content)
    report = checked("train.json")
    assert report["train_images"] == 4 and any("leaving out 2 images" in line for line in report["warnings"])
    assert pixels("train.json") == {"background": 4096 - 192, "cell": 192}
    assert checked("train.json", task="instances")["ignored_share"] == 64 / 4096
    assert tl.score("masks", "train.json", task="instances")["true_objects"] == 2
    save("train.json", coco(NAMES, [[]]))
    with pytest.raises(tl.InputError, match="not only boxes"):
        checked("train.json")
    Path("train.json").write_text(json.dumps(content)[:-20])
    with pytest.raises(tl.InputError, match="train.json: is damaged"):
        checked("train.json")


def labelme(*shapes: tuple[str, str, Any], size: tuple[int, int] = SIZE, **more: Any) -> dict[str, Any]:
    entries = [{"label": label, "shape_type": kind, "points": points} | more for label, kind, points in shapes]
    return {"shapes": entries, "imagePath": "a.png", "imageData": None, "imageHeight": size[0], "imageWidth": size[1]}


def test_labelmes_shapes_are_drawn_as_its_own_export_draws_them() -> None:
    right = Image.new("L", (64, 64))
    pen = ImageDraw.Draw(right)
    pen.polygon([(2.5, 3.2), (30.1, 6), (12, 28.7)], outline=1, fill=1)
    pen.rectangle([8, 8, 14.5, 12], outline=2, fill=2)
    pen.rectangle([10, 9, 11, 10], fill=0)
    pen.ellipse([45, 5, 55, 15], outline=1, fill=1)
    pen.line([(4, 40), (20, 44), (24, 60)], fill=2, width=10, joint="curve")
    pen.ellipse([55, 55, 65, 65], outline=1, fill=1)
    pen.point([(40, 30), (41, 31)], fill=2)
    Image.fromarray(np.eye(2, dtype=np.uint8)).save(patch := io.BytesIO(), "PNG")
    content = labelme(
        ("a", "polygon", [(2.5, 3.2), (30.1, 6), (12, 28.7)]),
        ("b", "rectangle", [(14.5, 12), (8, 8)]),
        ("_background_", "rectangle", [(10, 9), (11, 10)]),
        ("a", "circle", [(50, 10), (53, 14)]),
        ("b", "linestrip", [(4, 40), (20, 44), (24, 60)]),
        ("a", "point", [(60, 60)]),
        ("b", "mask", [(40, 30), (41, 31)]),
        size=(64, 64),
        mask=base64.b64encode(patch.getvalue()).decode(),
    )
    assert np.array_equal(drawn(save("a.json", content), (64, 64)), np.asarray(right))


def test_labelme_shows_a_photo_upright_and_qupath_as_it_is_stored() -> None:
    project(Path(), {"a": scene(0, (40, 32))})
    os.remove("images/a.png")
    (exif := Image.Exif())[274] = 6
    Image.fromarray(scene(0, (32, 40))[0]).save("images/a.jpg", exif=exif)
    stored = np.zeros((32, 40), np.uint8)
    stored[0:4, 0:10] = 1
    Image.fromarray(np.rot90(stored, -1)).save("masks/a.png")
    save("qupath/a.geojson", [feature([box(0, 0, 10, 4)])])
    save("labelme/a.json", labelme(("cell", "rectangle", [(28, 0), (31, 9)]), size=(40, 32)))
    assert [tl.score("masks", tool, images="images")["dice"] for tool in ("qupath", "labelme")] == [1, 1]
    save("labelme/a.json", labelme(size=(80, 64)))
    with pytest.raises(tl.InputError, match=r"drawn on a picture of size \[80, 64\]"):
        checked("labelme")


def roi(kind: str, name: str = "", points: Any = None, **members: Any) -> Any:
    made = roifile.ImagejRoi() if points is None else roifile.ImagejRoi.frompoints(points)
    for key, value in ({"roitype": roifile.ROI_TYPE[kind], "name": name} | members).items():
        setattr(made, key, value)
    return made


def rectangle(name: str, left: int, top: int, right: int, bottom: int, kind: str = "RECT", **members: Any) -> Any:
    return roi(kind, name, left=left, top=top, right=right, bottom=bottom, **members)


def test_imagejs_areas() -> None:
    def area(one: Any) -> Array:
        one.tofile("0001-0001.roi")
        return drawn("0001-0001.roi")

    assert area(rectangle("", 2, 3, 7, 5))[3:5, 2:7].all() and drawn("0001-0001.roi").sum() == 10
    assert area(rectangle("", 0, 0, 10, 10, "OVAL")).sum(1)[:10].tolist() == [4, 8, 8, 10, 10, 10, 10, 8, 8, 4]
    assert area(rectangle("", 0, 0, 20, 10, rounded_rect_arc_size=10)).sum() == 80 + 100
    assert area(roi("TRACED", points=np.array(box(2, 3, 7, 5), int))).sum() == 10
    assert area(roi("FREEHAND", points=np.array(box(2.4, 3.6, 7.6, 5.4)))).sum() == 6
    square = [0, 0, 0, 1, 20, 0, 1, 20, 20, 1, 0, 20, 4]
    for hole, size in ([0, 2, 2, 1, 6, 2, 1, 6, 6, 1, 2, 6, 4], 16), ([0, 2, 2, 2, 8, 20, 14, 2, 4], 72):
        path = np.array(square + hole, np.float32)
        assert (
            abs(400 - area(rectangle("", 0, 0, 20, 20, multi_coordinates=path, shape_roi_size=len(path))).sum() - size)
            <= size // 20
        )
    circle = 16 + 12 * np.array([(np.cos(n * np.pi / 3), np.sin(n * np.pi / 3)) for n in range(6)])
    smooth = roi("POLYGON", points=circle)
    smooth.options |= roifile.ROI_OPTIONS.SPLINE_FIT
    assert area(smooth).sum() == pytest.approx(np.pi * 144, rel=0.02)
    with pytest.raises(tl.InputError, match="has lines or points"):
        area(roi("POLYLINE", points=[[1, 1], [9, 1]]))
    assert np.nansum(drawn("0001-0001.roi", background=None)[1]) == 9


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["0012-0034", "0012-0034-1"], ["unclassified"]),
        (["cell 1", "cell_02", "nucleus-1"], ["cell", "nucleus"]),
        (["grade 1", "grade 1", "grade 2"], ["grade 1", "grade 2"]),
    ],
)
def test_a_rois_name_gives_its_class(names: list[str], classes: list[str]) -> None:
    roifile.roiwrite("a.zip", [rectangle(name, 0, 0, 2, 2) for name in names], name=map(str, range(9)))
    drawing = read_any(Path("a.zip"))
    assert isinstance(drawing, Drawing) and drawing.classes() == classes


def test_rois_lie_on_their_slices() -> None:
    right = np.zeros((6, *SIZE), np.uint8)
    right[1, :2, :4], right[2, :2, :5], right[4, :2, :6] = 1, 1, 1
    Path("masks").mkdir()
    tifffile.imwrite("masks/a.tif", right, imagej=True, metadata={"axes": "ZYX"})
    rois = [rectangle("1", 0, 0, 4, 2, position=2), rectangle("2", 0, 0, 5, 2, z_position=3, t_position=1)]
    roifile.roiwrite("a_RoiSet.zip", [*rois, rectangle("0005-0001-0003", 0, 0, 6, 2)])
    assert tl.score("masks/a.tif", "a_RoiSet.zip")["dice"] == 1
    roifile.roiwrite("a_RoiSet.zip", [rectangle("3", 0, 0, 6, 2)])
    with pytest.raises(tl.InputError, match="names no slice, but its image has 6"):
        tl.score("masks/a.tif", "a_RoiSet.zip")


def write_labelme_beside(split: Path, names: list[str]) -> None:
    for name in names:
        save(split / f"{name}.json", labelme(("cell", "rectangle", [(2, 2), (9, 9)])))


def write_roi_sets(split: Path, names: list[str]) -> None:
    (folder := split.parent / "drawn" / split.name).mkdir(parents=True)
    for name in names:
        roifile.roiwrite(folder / f"{name}_RoiSet.zip", [rectangle("cell 1", 2, 2, 10, 10)])


def write_roboflow(split: Path, names: list[str]) -> None:
    save(split / "_annotations.coco.json", coco(names, [[np.ravel(box(2, 2, 10, 10)).tolist()]]))


def write_coco(split: Path, names: list[str]) -> None:
    save(
        split.parent / f"annotations/instances_{split.name}.json", coco(names, [[np.ravel(box(2, 2, 10, 10)).tolist()]])
    )


@pytest.mark.parametrize("write", [write_labelme_beside, write_roi_sets, write_roboflow, write_coco])
def test_plan_finds_annotations(write: Callable[[Path, list[str]], None]) -> None:
    for split, names in (Path("set/train"), NAMES[:4]), (Path("set/valid"), NAMES[4:]):
        split.mkdir(parents=True)
        for name in names:
            Image.fromarray(scene(int(name[1]))[0]).save(split / f"{name}.png")
        write(split, names)
    tl.plan("set", 0.01, out="config.yaml", progress=False)
    report = tl.check("config.yaml")
    assert (report["train_images"], report["val_images"], report["classes"][1]["name"]) == (4, 2, "cell")


@pytest.mark.parametrize(
    "content",
    ["", "{", '{"type": "FeatureCollection"}', '[{"type": "Polygon", "coordinates": [[[0, NaN]]]}]', "[" * 100_000],
)
def test_a_damaged_file_is_refused_by_name(content: str) -> None:
    outlined(lambda _: [feature([box(0, 0, 4, 4)])])
    Path("outlines/s3.geojson").write_text(content)
    with pytest.raises(tl.InputError, match=r"s3\.geojson: (is damaged|has a shape whose)"):
        checked()


def test_a_plugin_adds_annotations_and_images() -> None:
    project(Path())
    for name in NAMES:
        np.save(f"images/{name}.npy", np.asarray(Image.open(f"images/{name}.png")))
        os.remove(f"images/{name}.png")
        save(f"images/{name}.boxes", [["cell", [box(0, 0, 4, 4), box(1, 1, 2, 2)]]])
    Path("own.py").write_text(
        "import json, numpy, tapeline\n"
        "tapeline.register_format('npy', ['.npy'], numpy.load, numpy.save)\n"
        "tapeline.register_annotations('boxes', ['.boxes'], lambda file: json.loads(file.read_text()))\n"
    )
    settings = "config.yaml", "plugins=[own.py]", "data.train.targets=images", "data.val=0"
    assert json.loads(command("check", *settings, "--json").stdout)["classes"][1]["pixels"] == 90
    command("train", *settings, "--out", "run")
    command("predict", "run", "images", "--out", "results", "--plugin", "own.py")
    assert np.load("results/s0.npy").shape == SIZE


def test_what_lacks_the_extra_says_how_to_get_it() -> None:
    outlined(lambda _: [feature([box(0, 0, 4, 4)])])
    save("all.json", coco(NAMES, []))
    advice, native = "tapeline[formats]", os.environ["TAPELINE_COMMAND"]
    for targets in "outlines", "all.json":
        assert advice in run(native, "check", "config.yaml", f"data.train.targets={targets}", status=2).stderr
    Path("images/b.ome.zarr").mkdir()
    assert advice in run(native, "check", "config.yaml", status=2).stderr
    Path("a.roi").touch()
    Path("scan").mkdir()
    Path("scan/a.dcm").touch()
    printed = script("""
        libraries = ["zarr", "pydicom", "roifile", "PIL", "shapely"]
        assert not sys.modules.keys() & libraries
        sys.modules.update(dict.fromkeys(libraries))
        for targets in "a.roi", "scan", "images/b.ome.zarr":
            try:
                tl.score("masks/s0.png", targets)
            except tl.InputError as error:
                print(error)
    """).stdout
    assert printed.count(advice) == 3
