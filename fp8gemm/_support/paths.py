"""Where the package's data lies: inside it once installed, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def _data_folder(name: str) -> Path:
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


SOURCES = _data_folder("csrc") / "cutlass"
TABLES = _data_folder("dispatch_tables")
PREBUILT = _PACKAGE / "prebuilt"
