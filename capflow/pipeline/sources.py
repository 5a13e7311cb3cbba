"""Reading the caption files that a dataset's settings name."""

from pathlib import Path

from capflow.config.settings import Settings, sources
from capflow.sources.caption_reader import Reading, read_captions


def read_sources(folder: Path, settings: Settings) -> Reading:
    return read_captions(
        sources(settings.captions, folder),
        roots=sources(settings.images, folder),
        split_lists=sources(settings.split_lists, folder),
        tokenizer=settings.tokenizer,
        image_column=settings.image_column,
        caption_columns=settings.caption_columns,
        encoding=settings.encoding,
    )
