"""Commands that inspect, validate, copy and maintain a dataset."""

from pathlib import Path
from typing import Annotated

import typer

import laa3d_devkit
from laa3d_devkit.cli.common import Force, ImageRoot, ImageSize, Json, Root, Split, Where, print_json
from laa3d_devkit.cli.conditions import open_selection
from laa3d_devkit.utils.text import format_count

Images = Annotated[str, typer.Option(metavar="link|copy", help="Refer to the source images, or copy them into OUT.")]


def create_demo(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="Output directory for the dataset, images and metrics.")],
    seed: Annotated[int, typer.Option(min=0, help="Random seed.")] = 0,
    force: Force = False,
) -> None:
    """Simulate a small dataset and predictions, then evaluate and render them."""
    from laa3d_devkit.demo import run_demo

    print(run_demo(out, seed=seed, force=force))


def print_summary(
    root: Root, split: Split = None, where: Where = None, image_size: ImageSize = None, json: Json = False
) -> None:
    """Count sequences, frames and annotations, by class and by split."""
    ds = open_selection(root, split, where, image_size=image_size)
    summary = ds.summary()
    if json:
        return print_json(summary)
    counts = ", ".join(
        format_count(summary[f"{name}s"], name) for name in ("sequence", "frame", "instance", "annotation")
    )
    unlabeled_count = summary["unlabelled_frames"]
    print(f"{root}: {counts}{f'; {unlabeled_count:,} of the frames unlabelled' if unlabeled_count else ''}")
    for section in (ds.list_categories(), ds.splits and ds.list_splits(), "\n".join(summary["notes"])):
        if section:
            print(f"\n{section}")
    return None


def check(
    root: Root,
    split: Split = None,
    where: Where = None,
    images: Annotated[bool, typer.Option(help="Read each image's header and end.")] = True,
    image_root: ImageRoot = None,
    image_size: ImageSize = None,
    json: Json = False,
) -> None:
    """Validate references, values, images and tracks. Exits with 1 if there is an error."""
    report = open_selection(root, split, where, image_root=image_root, image_size=image_size).check(images=images)
    if json:
        print_json(report.to_dict())
    else:
        print(report)
    raise typer.Exit(0 if report.ok else 1)


def save_subset(
    root: Root,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The directory of the new dataset.")],
    more_conditions: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Further conditions after one --where.")
    ] = None,
    split: Split = None,
    where: Where = None,
    drop_empty: Annotated[bool, typer.Option("--drop-empty", help="Omit frames without a selected box.")] = False,
    images: Images = "link",
    image_root: ImageRoot = None,
    image_size: ImageSize = None,
    force: Force = False,
) -> None:
    """Write the part of a dataset that meets all conditions as a new dataset."""
    conditions = [*(where or ()), *(more_conditions or ())]
    ds = open_selection(root, split, conditions, image_root=image_root, image_size=image_size)
    print(ds.select(drop_empty=drop_empty).save(out, images=images, force=force))


def save_merge(
    roots: Annotated[list[Path], typer.Argument(metavar="ROOT...", help="The datasets to merge.")],
    out: Annotated[Path, typer.Option("--out", metavar="OUT", help="The directory of the new dataset.")],
    prefix: Annotated[bool, typer.Option("--prefix", help="Start each sequence's name with its dataset's.")] = False,
    images: Images = "link",
    force: Force = False,
) -> None:
    """Write several datasets as one new dataset."""
    from laa3d_devkit.facade import merge_datasets

    print(merge_datasets(roots, out, prefix=prefix, images=images, force=force))


def relocate_dataset(
    root: Root,
    image_root: Annotated[Path, typer.Option(metavar="DIR", help="The new path of the image directory.")],
    old_image_root: Annotated[Path | None, typer.Option(metavar="DIR", help="Its former path, if ambiguous.")] = None,
) -> None:
    """Store the new location of a dataset's images after they were moved."""
    from laa3d_devkit.tables.relocation import relocate_images

    relocate_images(root, image_root, old_image_root=old_image_root)
    print(f"The image root of {root} is now {laa3d_devkit.LAA3D(root).image_root}.")


def prune(root: Root) -> None:
    """Compact the edit journal, and delete the previous table generations that are retained for open readers."""
    from laa3d_devkit.tables.editor import DatasetEditor
    from laa3d_devkit.tables.storage import manifest

    editor = DatasetEditor(root)
    deleted_count = manifest.prune_generations(editor.root)  # Prune first: compaction needs free disk space.
    editor.compact_journal()
    print(f"Deleted {format_count(deleted_count + manifest.prune_generations(editor.root), 'earlier generation')}.")
