"""The notebooks' stored outputs, and the edits that the research notebook suggests.

CI executes the unedited notebooks in a separate session.
"""

import json
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.support.process import ROOT

NOTEBOOK_PATHS = sorted(ROOT.glob("notebooks/*.ipynb"))
RESEARCH_NOTEBOOK_PATH = ROOT / "notebooks/3_research.ipynb"
FCADAM_LINE = "return fcgd_optax.fcadam(learning_rate, alpha=alpha, **options)"
# The last feature is constant, so the derivative in alpha is NaN without eps_root.
CUSTOM_TASK_CODE = """
ERROR_LABEL = "mean squared error"
x = np.float32(np.random.default_rng(0).normal(size=(30, 3)) * [1, 1, 0])
train_split, validation_split, test_split = ((p, p[:, 0]) for p in np.split(x, 3))
init_params = lambda key: jax.random.normal(key, (3,))
compute_error = compute_loss = lambda params, x, y: jnp.mean((x @ params - y) ** 2)
"""


def read_cells(path, cell_type):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == cell_type]


def read_sources(path, cell_type):
    return ["".join(cell["source"]) for cell in read_cells(path, cell_type)]


@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.name)
def test_stored_outputs_are_complete_and_have_no_errors_or_paths(path):
    install_cell, *cells = read_cells(path, "code")
    assert install_cell["outputs"] == []
    assert [cell["execution_count"] for cell in cells] == [*range(2, len(cells) + 2)]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert {output["output_type"] for output in outputs} == {"stream", "display_data"}
    for output in outputs:
        assert output.get("name") != "stderr"
        assert not re.search(r"/\w+/|://", "".join(output.get("text", [])))


@pytest.mark.integration
def test_research_notebook_runs_with_a_custom_task_and_optimizer():
    text = "".join(read_sources(RESEARCH_NOTEBOOK_PATH, "markdown"))
    (suggested_line,) = re.findall("`(return .*?)`", text)
    _, imports, _, *experiments = read_sources(RESEARCH_NOTEBOOK_PATH, "code")
    code = "\n".join([imports, CUSTOM_TASK_CODE, *experiments])
    for old, new in {FCADAM_LINE: suggested_line, "= 500, 32": "= 20, 32"}.items():
        assert code.count(old) == 1
        code = code.replace(old, new)
    namespace = {}
    with plt.rc_context({"backend": "agg"}):
        exec(code, namespace)
        plt.close("all")
    results = {
        "test_errors": list(namespace["test_errors"].values()),
        "norm_ratio": namespace["metrics"]["norm_ratio"],
        "alpha": namespace["adaptive_metrics"]["alpha"],
        "derivatives": namespace["derivatives"],
    }
    for name, values in results.items():
        assert np.isfinite(values).all(), name
    assert results["derivatives"].any()
    assert np.ptp(results["alpha"]) > 0.1
