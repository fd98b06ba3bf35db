"""The checks that CI runs after the README's test command. `nox --list` names them."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))  # nox does not add this directory.
from tests.support import examples

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent
LATEST_PYTHON = (ROOT / ".python-version").read_text("utf-8").strip()
COLAB_PYTHON = "3.13"
VERSION_SETS = {
    "colab": (COLAB_PYTHON, ["jax==0.11.1", "optax==0.2.9", "numpy==2.4.6"]),
    "0.11.2": (LATEST_PYTHON, ["jax==0.11.2", "optax==0.2.9"]),
    "newest": (LATEST_PYTHON, ["jax==0.12.2", "optax==0.2.9"]),
}
# For sessions that spend most of their time compiling, and do not measure speed.
SKIP_LLVM_OPTIMIZATIONS = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
# These do not depend on JAX's version.
NEWEST_ONLY_TEST_PATHS = [
    "tests/benchmarks",
    "tests/test_docstrings.py",
    "tests/test_errors.py",
]
# As command-line flags, these options would invalidate mypy's cache of JAX.
UNTYPED_SCRIPT_HEADER = "# mypy: allow-untyped-defs, check-untyped-defs\n"


def parametrize_versions(*names: str) -> Callable:
    """Creates one session for each named entry of `VERSION_SETS`."""
    params = [nox.param(*VERSION_SETS[name], id=name) for name in names]
    return nox.parametrize("python,pins", params)


@nox.session
def lint(session: nox.Session) -> None:
    """Runs ruff on all code, mypy on the source, and type-checks the docs' examples."""
    session.install("-e", ".[dev]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    check_example_types(session)


def check_example_types(session: nox.Session) -> None:
    """Type-checks each example of the README and the manual as a user's script."""
    directory = Path(session.create_tmp())
    for name, code in examples.generate_scripts():
        (directory / f"{name}.py").write_text(UNTYPED_SCRIPT_HEADER + code, "utf-8")
    # Optax ships no py.typed marker, so both checkers treat its types as unknown.
    config = {
        "useLibraryCodeForTypes": False,
        "reportPossiblyUnboundVariable": False,  # Examples print a loop's last loss.
        "extraPaths": [str(ROOT)],
    }
    (directory / "pyrightconfig.json").write_text(json.dumps(config), "utf-8")
    session.run("pyright", "--project", directory)
    session.run("mypy", directory)


@nox.session(python=COLAB_PYTHON)
def colab(session: nox.Session) -> None:
    """Runs the library's tests on Colab's versions. Arguments after -- go to pytest."""
    _, pins = VERSION_SETS["colab"]
    session.install("-e", ".[test-library]", *pins)
    session.run(
        "pytest",
        "--quiet",
        # The README's command runs every test of the GPU update, and more combinations.
        "--combinations=values",
        *["-k", "not cuda or test_differential"],
        *(f"--ignore={path}" for path in NEWEST_ONLY_TEST_PATHS),
        *session.posargs,
    )


@nox.session
@parametrize_versions("colab", "0.11.2", "newest")
def workarounds(session: nox.Session, pins: list[str]) -> None:
    """Fails if XLA no longer needs one of the workarounds."""
    session.install("-e", ".[test-library]", *pins)
    session.run(
        "pytest", "--quiet", "-n0", "-m", "still_needed", "tests/test_workarounds.py"
    )


@nox.session
def h100(session: nox.Session) -> None:
    """Compiles for H100 GPUs, and checks kernels, collectives and temporary memory."""
    session.install("-e", ".[h100]")
    # The checks read the optimized HLO, which LLVM does not affect.
    session.env.update(SKIP_LLVM_OPTIMIZATIONS)
    session.run("python", "-m", "benchmarks.h100", "--layers=4", "--pairwise")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Runs the integration tests, and each benchmark command briefly."""
    session.install("-e", ".[test]")
    session.run("pytest", "--quiet", "-n0", "-m", "integration", "tests/benchmarks")
    session.env.update(SKIP_LLVM_OPTIMIZATIONS)
    options = "--quick", f"--work={session.create_tmp()}"
    for name in ("speed", "study", "convergence"):
        session.run("python", "-m", f"benchmarks.{name}", *options)


@nox.session(python=COLAB_PYTHON)
def notebooks(session: nox.Session) -> None:
    """Runs each notebook on Colab's versions, and checks that JAX is not upgraded."""
    _, pins = VERSION_SETS["colab"]
    # Colab has these packages already, so the notebooks' first cells skip them.
    preinstalled = "flax==0.11.2", "matplotlib", "scikit-learn", "scipy", "statsmodels"
    session.install("ipykernel", "nbclient", "pip", *preinstalled, *pins)
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        session.run("jupyter", "execute", notebook)
    session.run("python", "-c", "import jax; assert jax.__version__ == '0.11.1'")


@nox.session
@nox.parametrize("source", ["wheel", "git"])
def install(session: nox.Session, source: str) -> None:
    """Runs the README's training example with only the library installed."""
    session.chdir(session.create_tmp())
    if source == "wheel":
        session.run("uv", "build", "--quiet", "--wheel", "--out-dir=.", ROOT)
        session.install(*map(str, Path().glob("*.whl")))
    else:
        session.install(f"git+{ROOT.as_uri()}")
    checks = """
import importlib.metadata, importlib.resources
assert fcgd_optax.__version__ == importlib.metadata.version("fcgd-optax")
assert loss < 1e-6 and (importlib.resources.files("fcgd_optax") / "py.typed").is_file()
"""
    session.run(
        "python", "-c", examples.read_code_blocks(ROOT / "README.md")[1] + checks
    )
