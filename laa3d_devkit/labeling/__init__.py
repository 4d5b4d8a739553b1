"""Build a labeled dataset from videos: `ingest`, then `label` or `import_flight_log`."""

from typing import TYPE_CHECKING

from laa3d_devkit.utils.imports import make_lazy_importers

__all__ = ["FlightFit", "Session", "import_flight_log", "ingest", "label", "serving"]

if TYPE_CHECKING:
    from laa3d_devkit.labeling.flight_log.importer import FlightFit, import_flight_log
    from laa3d_devkit.labeling.ingestion.videos import ingest
    from laa3d_devkit.labeling.server import label, serving
    from laa3d_devkit.labeling.session import Session
else:
    _MODULE_BY_NAME = {
        "FlightFit": "flight_log.importer",
        "Session": "session",
        "import_flight_log": "flight_log.importer",
        "ingest": "ingestion.videos",
        "label": "server",
        "serving": "server",
    }
    __getattr__, __dir__ = make_lazy_importers(__name__, _MODULE_BY_NAME)
