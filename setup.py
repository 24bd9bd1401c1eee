"""The package layout, with configs/ installed as nmt.configs, and the C++ kernels. All else is in pyproject.toml."""

import copy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("nmt/ops/cpu/kernels")
FLAGS = "-std=c++17 -O3 -g0 -fopenmp -fvisibility=hidden -ffp-contract=fast -mavx2 -mfma"
AVX512 = "-mavx512f -mavx512bw -mavx512dq -mavx512vl"
INSTRUCTION_SETS = {  # nmt/ops/cpu/native.py chooses among them
    "avx2": "",
    "avx_vnni": "-mavxvnni",
    "avx512": AVX512,
    "avx512_vnni": f"{AVX512} -mavx512vnni",
    "amx": f"{AVX512} -mavx512vnni -mamx-tile -mamx-bf16",
}


class BuildInSeparateFolders(build_ext):
    """All builds compile the same source file. With -j they run in parallel, so each needs its own object folder."""

    def build_extension(self, ext: Extension) -> None:
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(command, ext)


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": BuildInSeparateFolders},
        packages=[*find_packages(include=["nmt", "nmt.*"]), "nmt.configs"],
        package_dir={"nmt": "nmt", "nmt.configs": "configs"},
        package_data={"nmt": ["py.typed"], "nmt.configs": ["*/*.yaml"]},
        include_package_data=False,
        ext_modules=[
            Extension(
                f"nmt.ops.cpu.kernels.{name}",
                [str(KERNELS / "kernels.cpp")],
                depends=sorted(map(str, KERNELS.glob("*.h"))),
                extra_compile_args=f"{FLAGS} {flags}".split(),
                extra_link_args=["-fopenmp"],
                optional=True,  # the install succeeds without a compiler
            )
            for name, flags in INSTRUCTION_SETS.items()
        ],
    )
