"""The built wheel, away from this checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

from tests.support import tiny

PACKAGES = {
    "otx_opt": "otx_opt",
    "otx_opt_api": "api/otx_opt_api",
    "otx_opt_tasks": "tasks/otx_opt_tasks",
    "otx_opt_presets": "configs/presets",
}


def test_the_wheel_holds_every_file_and_the_demo_needs_no_compiler_or_cv2(tmp_path):
    for folder in PACKAGES.values():
        shutil.copytree(tiny.ROOT / folder, tmp_path / "source" / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(tiny.ROOT / name, tmp_path / "source")
    expected = {
        f"{package}/{path.relative_to(tmp_path / 'source' / folder).as_posix()}"
        for package, folder in PACKAGES.items()
        for path in (tmp_path / "source" / folder).rglob("*.*")
    }
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--wheel-dir", tmp_path, tmp_path / "source"], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(tmp_path / "site")

    (tmp_path / "site/cv2.py").write_text("raise SystemExit('cv2 was imported')")
    (tmp_path / "home").mkdir()
    paths = os.pathsep.join([str(tmp_path / "site"), os.environ["PYTHONPATH"]])
    bare = os.environ | {"PATH": "", "HOME": str(tmp_path / "home"), "PYTHONPATH": paths}
    code = "import otx_opt, otx_opt.cli; print(otx_opt.__file__); otx_opt.cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "demo"], env=bare, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert "Accepted" in done.stdout
