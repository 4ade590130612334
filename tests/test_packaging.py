import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_a_wheel_built_from_the_sdist_holds_the_command_the_kernels_and_the_page(tmp_path):
    pytest.importorskip("hatchling")
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site, wheel], check=True)

    def outside(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True)

    assert "score" in outside(site / "bin" / "gpuanom", "--help")
    found = outside(sys.executable, "-c", "from gpuanom.device.kernels import KERNEL_FOLDER as f; print(f, end='')")
    assert Path(found) == site / "gpuanom" / "kernels" and not (site / "kernels").exists()
    for source, installed in [(ROOT / "kernels", Path(found)), (ROOT / "gpuanom", site / "gpuanom")]:
        files = [path for path in source.rglob("*.*") if "__pycache__" not in path.parts]
        assert files and all((installed / path.relative_to(source)).exists() for path in files)
