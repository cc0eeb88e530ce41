import tomllib

from packaging.requirements import Requirement

from isotropy_icl._project import shipped_root

# From pip-freeze.gpu.txt of the repository googlecolab/backend-info.
COLAB = {
    "distributed": "2026.1.1",
    "filelock": "4.2.4",
    "ipykernel": "6.17.1",
    "joblib": "1.6.0",
    "jupytext": "1.19.6",
    "matplotlib": "3.10.0",
    "numpy": "2.1.3",
    "openpyxl": "3.1.5",
    "pandas": "2.2.3",
    "psutil": "5.9.5",
    "pyarrow": "23.0.1",
    "pydantic": "2.14.1",
    "pyyaml": "6.0.3",
    "safetensors": "0.8.0",
    "scikit-learn": "1.6.1",
    "scipy": "1.16.3",
    "sentence-transformers": "5.7.0",
    "tabulate": "0.9.0",
    "torch": "2.11.0",
    "tqdm": "4.67.3",
    "transformers": "5.21.0",
    "typer": "0.27.3",
    "typing-extensions": "4.16.0",
}
# Only a build of the site needs these, so a notebook on Colab does not install them.
NOT_ON_COLAB = {"jupyter-book", "papermill", "sphinx-mathjax-offline", "sphinxcontrib-bibtex"}


def test_the_ranges_admit_colabs_own_packages_but_for_the_encoder():
    project = tomllib.loads((shipped_root() / "pyproject.toml").read_text())["project"]
    needed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["cluster"])
    replaced = [
        each.name
        for each in needed
        if each.name not in NOT_ON_COLAB and COLAB[each.name] not in each.specifier
    ]
    assert replaced == ["sentence-transformers"]
