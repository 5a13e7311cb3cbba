import json

import pytest


@pytest.fixture
def karpathy(tmp_path):
    """Write a Karpathy file from `(split, captions)` pairs. A third item sets fields; None removes one."""

    def write(*images):
        records = []
        for number, (split, captions, *changes) in enumerate(images):
            sentences = [{"tokens": text.split() if isinstance(text, str) else text} for text in captions]
            record = {"filename": f"{number}.jpg", "imgid": number, "split": split, "sentences": sentences}
            records.append({key: value for key, value in (record | dict(*changes)).items() if value is not None})
        path = tmp_path / "dataset.json"
        path.write_text(json.dumps({"images": records}))
        return path

    return write
