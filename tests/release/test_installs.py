"""A wheel and a git URL each install outside the checkout, and work there with the install read-only.

Each environment sees only the declared dependencies, which are linked from this one to save downloading them again.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
# Root writes whatever the mode bits say, unless it gives up this capability.
OBEYING_MODES = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []

SESSION = """
import sys
import sortinterp as si

assert si.__file__.startswith(sys.prefix), si.__file__
assert len(si.results("width")) == 480
agent = si.load("agent-wide")
assert agent.sort([3, 1, 2, 6, 5, 4]).sorted
assert si.capture(agent, [3, 1, 2, 6, 5, 4])["pattern", 0].shape == (1, 1, 6, 6)
assert si.load("sorter-plain")([8, 3, 8, 8, 6, 0, 0, 5, 9, 2]) == [0, 0, 2, 3, 5, 6, 8, 8, 8, 9]
si.views.explorer(agent).save("explorer.html")
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def dependencies(distribution, extras=(), found=None):
    """Every installed distribution that `distribution` needs, directly or not, by name and extras."""
    found = {} if found is None else found
    for needed in map(Requirement, distribution.requires or []):
        key = canonicalize_name(needed.name), frozenset(needed.extras)
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and key not in found:
            found[key] = metadata.distribution(needed.name)
            dependencies(found[key], needed.extras, found)
    return found


def install(source, folder):
    venv.create(folder, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--no-deps", source)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (installed,) = metadata.distributions(path=[str(packages)])
    for needed in dependencies(installed).values():
        for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(needed.locate_file(name))
    run(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "check")


def make_read_only(folder):
    run("chmod", "-R", "a-w", folder)  # which does not follow the links to the dependencies
    assert subprocess.run([*OBEYING_MODES, "touch", folder / "file"], capture_output=True).returncode != 0


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source distribution
    (built,) = folder.glob("*.whl")
    return built


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(("source", "home_is_writable"), [(wheel, True), (git_url, False)])
def test_a_read_only_install_does_the_main_job(source, home_is_writable, tmp_path):
    environment, home, work = (tmp_path / name for name in ("environment", "home", "work"))
    install(source(tmp_path / "dist"), environment)
    home.mkdir()
    work.mkdir()
    make_read_only(environment)
    if not home_is_writable:
        make_read_only(home)

    def as_user(program, *arguments):
        variables = {"HOME": str(home), "PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1"}
        return run(*OBEYING_MODES, environment / "bin" / program, *arguments, cwd=work, env=variables)

    if source is wheel:
        study = as_user("sortinterp", "reproduce", "width", "--quick", "--out", "width")
        assert "Figure 1. Accuracy against width" in (work / "width" / "report.html").read_text()
    else:
        study = as_user("sortinterp", "sweep", "width/agents", "--length", "4", "--steps", "20k", "--seeds", "2")
    # The compiled kernel is kept in the home folder; failing that, a warning says how to keep it.
    assert any(home.rglob("*.nbi")) == home_is_writable
    assert ("NUMBA_CACHE_DIR" in study.stderr) != home_is_writable

    as_user("sortinterp", "report", "width/agents", "--out", "sweep.html")
    as_user("python", "-c", SESSION)
    assert all("sortinterp-view" in (work / name).read_text() for name in ("sweep.html", "explorer.html"))
