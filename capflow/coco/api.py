"""`COCO`: pycocotools' reading interface over the flat index."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capflow.coco import masks, results
from capflow.coco.cache import open_cached
from capflow.coco.columns import Columns, frame
from capflow.coco.container import Container
from capflow.coco.documents import Record, document
from capflow.coco.faults import count_faults, find_faults
from capflow.coco.ids import Id
from capflow.coco.index import Index, Section
from capflow.coco.index_builder import index_in_memory
from capflow.coco.views import ListsById, RecordList, RecordsById, TopLevel
from capflow.errors import DataError
from capflow.findings import Finding, format_findings, printable

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image

_FAULTS_SHOWN = 3


class _View(NamedTuple):
    """Stands in a pickle for one of a COCO's own views."""

    name: str


class COCO:
    """Any COCO file, with pycocotools' method names and results.

    The first open writes an index to `cache_dir` (by default the user's cache folder); later ones map it into memory.
    Records are decoded when asked for, so changing one changes nothing here.
    """

    def __init__(
        self, annotation_file: str | os.PathLike[str] | None = None, cache_dir: str | os.PathLike[str] | None = None
    ) -> None:
        if annotation_file is None:
            self._attach(index_in_memory(["{}"]))
            return
        file = Path(annotation_file).absolute()
        folder = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
        container = open_cached(file, folder)
        self._attach(container, partial(_reopen, file, folder, container.header.source_digest), file)
        if count := count_faults(self._index):
            first = format_findings(find_faults(self._index, file, _FAULTS_SHOWN))
            warnings.warn(f"{count:,} faulty ids; `findings` lists them all\n{first}", stacklevel=2)

    def _attach(
        self, container: Container, reopen: Callable[[], Container] | None = None, file: Path | None = None
    ) -> None:
        index = self._index = Index(container)
        self._reopen = reopen or partial(Container, container.content)
        self._file = file
        self.anns: Mapping[Id, Record] = RecordsById(index.annotations)
        self.imgs: Mapping[Id, Record] = RecordsById(index.images)
        self.imgToAnns: Mapping[Id, list[Record]] = ListsById(index.image_of, index.annotations_of)
        self.catToImgs: Mapping[Id, list[Id]] = ListsById(index.category_of, index.images_with)
        self.columns = Columns(index)
        self._views: dict[str, Any] = {
            **{name: getattr(self, name) for name in ("anns", "imgs", "imgToAnns", "catToImgs", "columns")},
            "images": RecordList(index.images),
            "annotations": RecordList(index.annotations),
        }
        for name in ("cats", "dataset", "findings"):
            vars(self).pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        """How to open the index again, and whatever the caller or a subclass has set, aliases of views included."""
        names = {id(view): _View(name) for name, view in self._views.items()}

        def with_views_named(values: dict[str, Any]) -> dict[str, Any]:
            return {key: names.get(id(values[key]), values[key]) for key in values}

        state = with_views_named(vars(self))
        for name in ("_index", "_views", "findings"):
            state.pop(name, None)
        if "cats" in state and state["cats"] == self._categories_by_id():
            del state["cats"]
        if state.get("dataset"):
            state["dataset"] = with_views_named(self.dataset)
            if state["dataset"] == with_views_named(self._top_level()):
                del state["dataset"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        def with_views(values: dict[str, Any]) -> dict[str, Any]:
            return {key: self._views[item.name] if isinstance(item, _View) else item for key, item in values.items()}

        self._attach(state["_reopen"]())
        vars(self).update(with_views(state))
        if state.get("dataset"):
            self.dataset = TopLevel(with_views(state["dataset"]))

    def __repr__(self) -> str:
        return f"<COCO: {', '.join(f'{len(section):,} {name}' for name, section in self._index.sections.items())}>"

    @cached_property
    def dataset(self) -> dict[str, Any]:
        """The file's top level. `images` and `annotations` are read-only views."""
        return self._top_level()

    def _top_level(self) -> TopLevel:
        lists = {**self._views, "categories": list(self._index.categories)}
        members = self._index.members().items()
        return TopLevel({key: lists[key] if isinstance(value, Section) else value for key, value in members})

    @cached_property
    def cats(self) -> dict[Id, Record]:
        """A plain dict, as categories are few."""
        return self._categories_by_id()

    def _categories_by_id(self) -> dict[Id, Record]:
        return RecordsById(self._index.categories).copy()

    @cached_property
    def findings(self) -> list[Finding]:
        """Missing and repeated ids, and annotations of unlisted images or categories, by position."""
        return find_faults(self._index, self._file)

    def frame(self, section: str = "annotations", fields: Sequence[str] | None = None) -> "pd.DataFrame":
        """A row for each of the annotations, images or categories, with `fields` or else all but `segmentation`.

        Annotations always have their ids, area, crowd flag and box; with `fields=[]` no record is decoded.
        """
        return frame(self._index, section, fields)

    def createIndex(self) -> None:
        """Index what has been put in `dataset`, in memory."""
        self._attach(index_in_memory(document(self.dataset)))

    def info(self) -> None:
        for key, value in (self.dataset.get("info") or {}).items():
            print(printable(f"{key}: {value}"))

    def getAnnIds(self, imgIds: Any = (), catIds: Any = (), areaRng: Any = (), iscrowd: Any = None) -> list[Id]:
        """Annotations that pass every filter given. The area lies strictly between the two bounds."""
        index = self._index
        return index.annotations.ids_at(index.select(_listed(imgIds), _listed(catIds), areaRng, iscrowd))

    def getCatIds(self, catNms: Any = (), supNms: Any = (), catIds: Any = ()) -> list[Id]:
        categories = [category for category in self._index.categories if category.get("id") is not None]
        for field, wanted in (("name", _listed(catNms)), ("supercategory", _listed(supNms)), ("id", _listed(catIds))):
            if wanted:
                categories = [category for category in categories if category.get(field) in wanted]
        return [category["id"] for category in categories]

    def getImgIds(self, imgIds: Any = (), catIds: Any = ()) -> list[Id]:
        """Those of `imgIds`, or of all images, that have every one of the categories."""
        required = [set(self._index.images_with(category)) for category in _listed(catIds)]
        if given := _listed(imgIds):
            required.insert(0, set(given))
        if not required:
            return list(self.imgs)
        found = required[0]
        for others in required[1:]:
            found &= others
        return list(found)

    def loadAnns(self, ids: Any = ()) -> list[Record]:
        return self._index.annotations.load(_listed(ids))

    def loadCats(self, ids: Any = ()) -> list[Record]:
        return self._index.categories.load(_listed(ids))

    def loadImgs(self, ids: Any = ()) -> list[Record]:
        return self._index.images.load(_listed(ids))

    def loadRes(self, resFile: Any) -> "COCO":
        """Predictions from a file, a list or an array of seven columns, ready for `COCOeval`."""
        annotations = results.read_results(resFile, set(self.imgs), self.annToRLE)
        dataset = {"info": self.dataset.get("info", {}), "images": self._index.images.runs()}
        if annotations and "caption" in annotations[0]:
            described = {annotation["image_id"] for annotation in annotations}
            dataset["images"] = [image for image in self._index.images if image.get("id") in described]
        else:
            dataset["categories"] = self._index.categories.runs()
        return coco_over(index_in_memory(document({**dataset, "annotations": annotations})))

    def loadNumpyAnnotations(self, data: NDArray[Any]) -> list[Record]:
        """Rows of image id, x, y, width, height, score and category id, as result records."""
        return results.from_array(data)

    def annToRLE(self, ann: Record) -> Record:
        """The segmentation as compressed RLE."""
        return masks.to_rle(ann, lambda: self._index.size_of(ann["image_id"]))

    def annToMask(self, ann: Record) -> NDArray[np.uint8]:
        """The segmentation as 0 and 1, height x width."""
        return masks.to_mask(ann, self.annToRLE(ann))

    def draw(self, image: "Image | NDArray[np.uint8] | str | os.PathLike[str]", anns: Iterable[Any]) -> "Image":
        """A new picture with masks, boxes, names and keypoints on it and captions below. `anns` are records or ids."""
        from capflow.coco.pillow_painter import draw

        given = [anns] if isinstance(anns, dict) else _listed(anns)
        records = [ann if isinstance(ann, dict) else self.anns[ann] for ann in given]
        size = self._index.size_of(records[0].get("image_id") if records else None)
        return draw(image, records, self.cats, size)

    def showAnns(self, anns: Sequence[Record], draw_bbox: bool = False) -> None:
        """Draw on the current matplotlib axes, and print captions."""
        from capflow.coco.matplotlib_painter import show

        show(anns, self.cats, draw_bbox)


def coco_over(container: Container, reopen: Callable[[], Container] | None = None) -> COCO:
    """It pickles as `reopen`, or without one as its content."""
    coco = COCO.__new__(COCO)
    coco._attach(container, reopen)
    return coco


def _reopen(file: Path, cache_dir: Path | None, digest: str) -> Container:
    container = open_cached(file, cache_dir)
    if container.header.source_digest != digest:
        raise DataError(f"{file} has changed since this COCO was opened; open it again")
    return container


def _listed(values: Any) -> list[Any]:
    if type(values) is list:
        return values
    if hasattr(values, "tolist"):
        values = values.tolist()
    return list(values) if hasattr(values, "__iter__") and not isinstance(values, str) else [values]
