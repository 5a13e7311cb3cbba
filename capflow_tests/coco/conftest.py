import json

import pytest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """The default cache folder, moved out of the user's home."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "capflow" / "coco"


@pytest.fixture
def write(tmp_path):
    def write(content, name="instances.json"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def scene():
    return {
        "info": {"year": 2020},
        "images": [
            {"id": 7, "file_name": "a.png", "width": 120, "height": 100},
            {"id": 0, "file_name": "b.png", "width": 120, "height": 100},
            {"id": 3, "file_name": "c.png", "width": 120, "height": 100},
        ],
        "annotations": [
            {
                "id": 10,
                "image_id": 0,
                "category_id": 1,
                "bbox": [20, 30, 60, 50],
                "area": 3000,
                "iscrowd": 0,
                "segmentation": [[20, 30, 80, 30, 80, 80, 20, 80]],
            },
            {
                "id": 11,
                "image_id": 7,
                "category_id": 2,
                "bbox": [0, 0, 10, 100],
                "area": 1000.5,
                "iscrowd": 1,
                "segmentation": {"counts": [0, 1000, 11000], "size": [100, 120]},
            },
            {"id": 12, "image_id": 0, "category_id": 2, "track": 2**60 + 1},
        ],
        "categories": [{"id": 1, "name": "dog", "supercategory": "animal"}, {"id": 2, "name": "hot dog"}],
    }
