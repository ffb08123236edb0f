import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_source_file(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "numba_fa", project / "numba_fa")
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, project)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=project, check=True, capture_output=True)

    (wheel,) = (project / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("numba_fa/")}
    sources = (path for path in (ROOT / "numba_fa").rglob("*") if path.is_file())
    expected = {path.relative_to(ROOT).as_posix() for path in sources if path.suffix != ".pyc"}
    assert packed == expected
    assert {"numba_fa/py.typed", "numba_fa/ptx/ampere.cu"} <= packed
    assert {f"numba_fa/_trace/assets/{name}" for name in ("page.html", "main.js")} <= packed
