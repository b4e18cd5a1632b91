from configparser import ConfigParser, ExtendedInterpolation

from setuptools import find_packages, setup

settings = ConfigParser(interpolation=ExtendedInterpolation())
settings.read("settings.ini", encoding="utf-8")
project = settings["project"]

# Folders outside the exported package that ship inside it.
SHIPPED = {"vlm_hidden_evo.experiments": "nbs/experiments", "vlm_hidden_evo.shipped": "data"}


def lines(value: str) -> list[str]:
    return list(filter(None, value.splitlines()))


setup(
    version=project["version"],
    description=project["description"],
    python_requires=project["requires_python"],
    install_requires=lines(project["requirements"]),
    extras_require={name: lines(value) for name, value in settings["extras"].items()},
    entry_points={
        "console_scripts": lines(project["console_scripts"]),
        "lmms_eval.models": lines(project["lmms_models"]),
    },
    packages=[*find_packages(include=["vlm_hidden_evo*"]), *SHIPPED],
    package_dir={"vlm_hidden_evo": "vlm_hidden_evo", **SHIPPED},
    package_data={
        "vlm_hidden_evo": ["py.typed"],
        "vlm_hidden_evo.experiments": ["*.ipynb"],
        "vlm_hidden_evo.shipped": ["*.csv", "recipes/*.yaml", "results/**/*"],
    },
)
