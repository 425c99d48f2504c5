"""Builds the simulator's library with gcc, once for each version of its sources."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import filelock

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
# By the name of TensorFlow's list of its functions: the file that TensorFlow opens.
_LIBRARIES = {
    "cuda": "libcuda.so.1",
    "cudart": "libcudart.so.12",
    "cublas": "libcublas.so.12",
    "cublasLt": "libcublasLt.so.12",
    "cudnn": "libcudnn.so.9",
    "cufft": "libcufft.so.11",
    "cusolver": "libcusolver.so.11",
    "cusparse": "libcusparse.so.12",
    "nccl": "libnccl.so.2",
    "nvml": "libnvidia-ml.so.1",
}
_HEADERS = (
    "third_party/gpus/cuda/include",
    "third_party/gpus/cuda/nvml/include",
    "third_party/gpus/cudnn/include",
    "external/cuda_nccl/include",
    "third_party/gpus/cuda/libcudacxx/include",
)
_NVML_ERROR_NOT_SUPPORTED = 3


def why_unavailable():
    """Return what this machine lacks for the simulator, or None."""
    if sys.platform != "linux":
        return "it needs Linux"
    if not shutil.which("gcc"):
        return "gcc is not installed"
    if not all((_tensorflow_headers() / folder).is_dir() for folder in _HEADERS):
        return "this build of TensorFlow has no CUDA support"
    if not cuda_compiler():
        return "ptxas is missing: pip install nvidia-cuda-nvcc-cu12"
    if _folder_of("nvidia.cuda_runtime"):
        return "TensorFlow would load NVIDIA's own libraries, which are installed beside it"
    return None


def cuda_compiler():
    """Return the folder with ptxas and libdevice, which XLA needs."""
    return _folder_of("nvidia.cuda_nvcc")


@functools.cache
def libraries():
    """Return a folder that has the simulator under the name of each of NVIDIA's libraries."""
    inputs = [path.read_bytes() for path in [*SOURCES, Path(__file__)]]
    version = zlib.crc32(b"".join([*inputs, importlib.metadata.version("tensorflow").encode()]))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tfmgpu-tests"
    folder = cache / f"simulator-{version:08x}"
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / "lock"):
        if not folder.exists():
            scratch = Path(tempfile.mkdtemp(dir=cache))
            _compile(scratch)
            scratch.rename(folder)
    return folder


def _compile(folder):
    driver, *others = _LIBRARIES.values()
    (folder / "stubs.c").write_text(_stubs())
    flags = ["-O1", "-g", "-Wall", "-Wno-deprecated-declarations", "-shared", "-fPIC", "-pthread"]
    flags += ["-Wl,-Bsymbolic", *(f"-isystem{_tensorflow_headers() / each}" for each in _HEADERS)]
    sources = [*(path for path in SOURCES if path.suffix == ".c"), folder / "stubs.c"]
    subprocess.run(["gcc", *flags, *sources, "-lrt", "-o", folder / driver], check=True)
    for name in others:
        (folder / name).symlink_to(driver)


def _stubs():
    """Return a weak definition, which a real one overrides, of all that TensorFlow looks up."""
    lines = [
        "static int succeed(void) { return 0; }",
        f"static int refuse(void) {{ return {_NVML_ERROR_NOT_SUPPORTED}; }}",
    ]
    listings = (_tensorflow_headers() / f"xla/tsl/cuda/{name}.inc" for name in _LIBRARIES)
    for name in sorted({n for path in listings for n in re.findall(r"\w+", path.read_text())}):
        stub = "refuse" if name.startswith("nvml") else "succeed"
        lines.append(f'int {name}(void) __attribute__((weak, alias("{stub}")));')
    return "\n".join(lines)


def _tensorflow_headers():
    return _folder_of("tensorflow") / "include"


def _folder_of(package):
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        return None
    return spec and Path(spec.submodule_search_locations[0])
