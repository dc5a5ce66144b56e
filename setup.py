from setuptools import find_packages, setup

# The rest is in setup.cfg, which cannot both find packages and add one from another folder.
setup(
    packages=[*find_packages(include=["mmopt_plugin*"]), "mmopt_plugin.configs"],
    package_dir={"mmopt_plugin": "mmopt_plugin", "mmopt_plugin.configs": "configs"},
)
