"""Draw the sample dataset and generate its captions and annotations: `python data/make_sample.py [FOLDER]`.

A scene is one coloured shape on some ground, by day or by night, often with a robot beside it. Its captions say only
what the pixels show, so a small model can learn them.
"""

import json
import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as masks

SCENES = 320
WIDTH, HEIGHT = 128, 96
OVERSAMPLING = 4
CAPTIONS_PER_SCENE = 5
# Of the 64 bits in a layout; far more than resizing or re-encoding a picture changes.
LEAST_DIFFERENCE = 16

SKIES = {"by day": (176, 216, 244), "at night": (22, 26, 58)}
GROUNDS = {"grass": (82, 156, 84), "sand": (206, 176, 128), "snow": (242, 244, 248)}
COLOURS = {
    "red": (220, 40, 40),
    "blue": (36, 88, 228),
    "yellow": (252, 216, 20),
    "purple": (142, 52, 186),
    "pink": (252, 132, 190),
}
# The distance of each corner from the centre, as a share of the radius, and the angle of the first.
SHAPES = {"ball": ([0.9] * 20, 0), "box": ([1.1] * 4, 45), "cone": ([1.1] * 3, -90), "star": ([1.1, 0.45] * 5, -90)}
CATEGORY_IDS = {name: number for number, name in enumerate([*SHAPES, "robot"], 1)}
JOINTS = ["head", "neck", "hip", "left_hand", "right_hand", "left_foot", "right_foot"]
SKELETON = [[1, 2], [2, 3], [2, 4], [2, 5], [3, 6], [3, 7]]

WITH_ROBOT = [
    "A robot {stands} {side} of a {colour} {shape} on the {ground}.",
    "A {colour} {shape} and a robot on the {ground} {time}.",
    "A robot {stands} {near} a {colour} {shape} {time}.",
    "There is a {colour} {shape} on the {ground}, with a robot {near} it.",
    "A {colour} {shape} {lies} on the {ground} {near} a robot.",
    "A robot has {found} a {colour} {shape} on the {ground} {time}.",
    "The robot {stands} {side} of the {colour} {shape} {time}.",
]
WITHOUT_ROBOT = [
    "A {colour} {shape} {lies} on the {ground} {time}.",
    "A {colour} {shape} {lies} alone on the {ground}.",
    "There is a {single} {colour} {shape} on the {ground} {time}.",
    "Someone {left} a {colour} {shape} on the {ground} {time}.",
    "A {single} {colour} {shape} {lies} outside {time}.",
    "The {shape} that {lies} on the {ground} is {colour}.",
    "A {drawing} of a {colour} {shape} on the {ground} {time}.",
]
SYNONYMS = {
    "stands": ["stands", "waits", "poses"],
    "near": ["near", "next to", "beside"],
    "lies": ["lies", "sits", "rests"],
    "found": ["found", "spotted", "reached"],
    "single": ["single", "lone", "solitary"],
    "left": ["left", "dropped", "forgot"],
    "drawing": ["drawing", "picture", "cartoon"],
}

Point = tuple[float, float]


@dataclass(frozen=True)
class Scene:
    time: str
    ground: str
    colour: str
    shape: str
    horizon: list[Point]
    outline: list[Point]
    joints: list[Point]


def regular_outline(centre: Point, radii: list[float], first_angle: float) -> list[Point]:
    angles = [math.radians(first_angle + 360 * corner / len(radii)) for corner in range(len(radii))]
    return [
        (round(centre[0] + radius * math.cos(angle), 1), round(centre[1] + radius * math.sin(angle), 1))
        for radius, angle in zip(radii, angles, strict=True)
    ]


def invent_robot(chance: random.Random, x: int) -> list[Point]:
    floor = chance.randint(76, 92)
    hands = [(x + reach, floor - chance.randint(20, 44)) for reach in (13, -13)]
    feet = [(x + side * chance.randint(4, 10), floor) for side in (1, -1)]
    return [(x, floor - 42), (x, floor - 33), (x, floor - 17), *hands, *feet]


def invent_scene(chance: random.Random) -> Scene:
    time, ground, colour, shape = (chance.choice(list(names)) for names in (SKIES, GROUNDS, COLOURS, SHAPES))
    horizon = [(x, chance.randint(12, 58)) for x in range(0, WIDTH + 1, WIDTH // 4)]
    radius = chance.randint(17, 23)
    x, joints = chance.randint(28, 100), []
    if chance.random() < 0.6:
        x, robot_x = chance.randint(27, 50), chance.randint(92, 110)
        if chance.random() < 0.5:
            x, robot_x = WIDTH - x, WIDTH - robot_x
        joints = invent_robot(chance, robot_x)
    shares, first_angle = SHAPES[shape]
    outline = regular_outline((x, chance.randint(56, 70)), [radius * share for share in shares], first_angle)
    return Scene(time, ground, colour, shape, horizon, outline, joints)


def robot_parts(joints: list[Point]) -> list[list[Point]]:
    """A square head, and a bar for each limb."""
    parts = [regular_outline(joints[0], [8] * 4, 45)]
    for start, end in SKELETON:
        (x0, y0), (x1, y1) = joints[start - 1], joints[end - 1]
        scale = 2 / math.hypot(x1 - x0, y1 - y0)
        dx, dy = (y1 - y0) * scale, (x0 - x1) * scale
        corners = [(x0 + dx, y0 + dy), (x1 + dx, y1 + dy), (x1 - dx, y1 - dy), (x0 - dx, y0 - dy)]
        parts.append([(round(x, 1), round(y, 1)) for x, y in corners])
    return parts


def draw(scene: Scene) -> Image.Image:
    picture = Image.new("RGB", (WIDTH * OVERSAMPLING, HEIGHT * OVERSAMPLING), SKIES[scene.time])
    areas = [
        ([*scene.horizon, (WIDTH, HEIGHT), (0, HEIGHT)], GROUNDS[scene.ground]),
        (scene.outline, COLOURS[scene.colour]),
    ]
    if scene.joints:
        areas += [(part, (96, 100, 108)) for part in robot_parts(scene.joints)]
    for outline, colour in areas:
        ImageDraw.Draw(picture).polygon([(x * OVERSAMPLING, y * OVERSAMPLING) for x, y in outline], colour)
    return picture.reduce(OVERSAMPLING)


def layout_of(picture: Image.Image) -> np.ndarray:
    """Which of the picture's 64 coarsest waves are stronger than their median."""
    grey = np.asarray(picture.convert("L").resize((32, 32), Image.Resampling.BOX), float)
    cosines = np.cos(np.outer(np.arange(8), np.arange(32) + 0.5) * np.pi / 32)
    waves = (cosines @ grey @ cosines.T).ravel()
    return waves > np.median(waves)


def distinct_scenes(chance: random.Random) -> list[tuple[Scene, Image.Image]]:
    drawn, layouts = [], np.empty((0, 64), bool)
    while len(drawn) < SCENES:
        scene = invent_scene(chance)
        picture = draw(scene)
        layout = layout_of(picture)
        if ((layouts != layout).sum(axis=1) >= LEAST_DIFFERENCE).all():
            drawn.append((scene, picture))
            layouts = np.vstack([layouts, layout])
    return drawn


def describe(scene: Scene, chance: random.Random) -> list[str]:
    side = "to the left" if scene.joints and scene.joints[0][0] < WIDTH / 2 else "to the right"
    templates = chance.sample(WITH_ROBOT if scene.joints else WITHOUT_ROBOT, CAPTIONS_PER_SCENE)
    wordings = [{slot: chance.choice(words) for slot, words in SYNONYMS.items()} for _ in templates]
    return [text.format(side=side, **vars(scene), **words) for text, words in zip(templates, wordings, strict=True)]


def instance(image_id: int, category: str, outlines: list[list[Point]]) -> dict:
    polygons = [[number for point in outline for number in point] for outline in outlines]
    mask = masks.merge(masks.frPyObjects(polygons, HEIGHT, WIDTH))
    return {
        "image_id": image_id,
        "category_id": CATEGORY_IDS[category],
        "segmentation": polygons,
        "area": int(masks.area(mask)),
        "bbox": masks.toBbox(mask).tolist(),
        "iscrowd": 0,
    }


def write_coco(path: Path, images: list[dict], annotations: list[dict], **rest: list[dict]) -> None:
    info = {"description": "capflow's sample: drawn scenes with generated captions and annotations"}
    content = {"info": info, "licenses": [], "images": images, "annotations": annotations, **rest}
    path.write_text(json.dumps(content, separators=(",", ":")) + "\n", encoding="utf-8")


def make_sample(folder: Path) -> None:
    chance = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    images, captions, instances, keypoints, map_lines = [], [], [], [], []
    for image_id, (scene, picture) in enumerate(distinct_scenes(chance), 1):
        name = f"scene_{image_id:03}.png"
        picture.save(folder / "images" / name, optimize=True)
        images.append({"id": image_id, "file_name": name, "width": WIDTH, "height": HEIGHT})
        map_lines.append(f"images/{name}\t{CATEGORY_IDS[scene.shape] - 1}\n")
        for caption in describe(scene, chance):
            captions.append({"id": len(captions) + 1, "image_id": image_id, "caption": caption})
        instances.append({"id": len(instances) + 1, **instance(image_id, scene.shape, [scene.outline])})
        if scene.joints:
            instances.append({"id": len(instances) + 1, **instance(image_id, "robot", robot_parts(scene.joints))})
            visible = [number for x, y in scene.joints for number in (x, y, 2)]
            keypoints.append({**instances[-1], "keypoints": visible, "num_keypoints": len(JOINTS)})

    categories = [
        {"id": number, "name": name, "supercategory": "shape" if name in SHAPES else "figure"}
        for name, number in CATEGORY_IDS.items()
    ]
    robot = {**categories[-1], "keypoints": JOINTS, "skeleton": SKELETON}
    write_coco(folder / "captions.json", images, captions)
    write_coco(folder / "instances.json", images, instances, categories=categories)
    write_coco(folder / "keypoints.json", images, keypoints, categories=[robot])
    (folder / "map.txt").write_text("".join(map_lines), encoding="utf-8")


if __name__ == "__main__":
    make_sample(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "sample")
