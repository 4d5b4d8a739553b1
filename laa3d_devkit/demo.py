"""`laa3d demo`: simulate a dataset and results, then render and evaluate them, without a download."""

from __future__ import annotations

from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.render.report import FILES, write_report
from laa3d_devkit.sim import simulate
from laa3d_devkit.sim.results import simulated_results
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.utils.files import check_not_exists, resolve_path, translate_write_errors
from laa3d_devkit.utils.typing import PathLike

_OUTPUT_NAMES = ("dataset", "simulated_results.parquet", "pictures", "scores")
_SIMULATION_WARNING = (
    "Both the dataset and the results are simulated: the results are ground truth plus noise, from no model.\n"
    "These are not scores on LAA3D."
)


def run_demo(output_directory: PathLike, *, seed: int = 0, force: bool = False) -> str:
    """Write the demo to `output_directory` and return its summary. `seed` seeds the simulation; `force` overwrites."""
    root, results, image_directory, report_directory = (resolve_path(output_directory) / name for name in _OUTPUT_NAMES)
    check_not_exists(results, image_directory, report_directory, force=force)
    ds = simulate(root, "mini", seed, force=force)
    with translate_write_errors(
        output_directory
    ):  # delete old outputs first, so that an interrupted run leaves none beside a new dataset
        for path in (results, *image_directory.glob("val-[0-9].jpg"), *(report_directory / name for name in FILES)):
            path.unlink(missing_ok=True)
    val = ds.select(split="val")
    write_table(results, simulated_results(val, seed), force=True)

    for index, (_, samples) in enumerate(val.iter_sequences()):
        val.render_frame(samples[len(samples) // 2].token, results, out_path=image_directory / f"val-{index}.jpg")
    metrics = evaluate_detection(val, results)
    report = write_report(metrics, report_directory, caution=_SIMULATION_WARNING, force=True)
    paths = f"dataset   {root}\nresults   {results}\npictures  {image_directory}\nreport    {report}"
    return f"{_SIMULATION_WARNING}\n\n{metrics}\n\n{paths}"
