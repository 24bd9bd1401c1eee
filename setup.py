"""The package layout: configs/ is installed as nmt.configs. All else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["nmt", "nmt.*"]), "nmt.configs"],
    package_dir={"nmt": "nmt", "nmt.configs": "configs"},
    package_data={"nmt": ["py.typed"], "nmt.configs": ["*/*.yaml"]},
    include_package_data=False,
)
