"""The system's C++ compiler: finding it, running it, and loading what it builds."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from odeadjoint.compiler.fallback import Remembered
from odeadjoint.compiler.targets import disk_cache
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.core.interrupts import allow_interrupt

Command = tuple[str, ...]

_SECONDS_TO_START = 15.0  # with `_BYTES_PER_SECOND`, tens of times what a compiler needs
_BYTES_PER_SECOND = 500
_APPLE_STUBS = "/usr/bin"


def find_compiler() -> Command:
    """The one that `CXX` names, with its flags, or else the usual one. Raises `CannotCompile` if none works."""
    compiler = _find_compiler(os.environ.get("CXX", ""), os.environ.get("PATH", os.defpath), sys.platform)
    require_working.raise_if_refused(compiler)
    return compiler


@Remembered
def _find_compiler(chosen: str, path: str, system: str) -> Command:
    if system == "win32":
        raise CannotCompile("kernels for the CPU are not built on Windows")
    try:
        name, *flags = shlex.split(chosen) or [""]
    except ValueError as error:
        raise CannotCompile(f"CXX={chosen} does not name a C++ compiler ({error})") from error
    for candidate in [name] if name else ["c++", "g++", "clang++"]:
        if found := shutil.which(os.path.expanduser(candidate), path=path):
            if system == "darwin" and os.path.dirname(found) == _APPLE_STUBS:
                _require_command_line_tools()
            return found, *flags
    raise CannotCompile(f"no C++ compiler was found{f' at CXX={chosen}' if name else ''}. Install g++ or clang++")


def _require_command_line_tools() -> None:
    """Without them, macOS's compilers are stubs that open an installer."""
    try:
        subprocess.run(
            [f"{_APPLE_STUBS}/xcode-select", "-p"], capture_output=True, check=True, timeout=_SECONDS_TO_START
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise CannotCompile("this Mac has no C++ compiler. Run `xcode-select --install`") from error


def build(compiler: Command, flags: Command, source: str, entry: str) -> ctypes.CDLL:
    """The library of `source`, which defines the function `entry`. Raises `CannotCompile` if the compiler fails."""
    command = *compiler, *flags

    def binary() -> bytes:
        require_working(compiler)
        return _compile(command, source)

    status = Path(command[0]).stat()
    identity = (command, status.st_mtime_ns, status.st_size, platform.machine(), platform.libc_ver())
    return disk_cache.cached(f"{identity}\n{source}", binary, lambda built: _load(built, entry))


@Remembered
def require_working(compiler: Command) -> None:
    """A compiler that hangs or builds for another machine shows it sooner on an empty function, and only once."""
    _load(_compile(compiler, 'extern "C" void empty() {}'), "empty")


def _compile(command: Command, source: str) -> bytes:
    limit = _SECONDS_TO_START + len(source) / _BYTES_PER_SECOND
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "kernels.so"
            arguments = [*command, "-shared", "-fPIC", "-x", "c++", "-", "-o", str(library)]
            result = subprocess.run(arguments, input=source.encode(), capture_output=True, timeout=limit)
            allow_interrupt()  # Ctrl-C also stops the compiler, which is then not to blame
            if result.returncode == 0:
                return library.read_bytes()
            lines = result.stderr.decode(errors="replace").splitlines()
            cause = next((line for line in lines if "error" in line), lines[0] if lines else "no message")
    except subprocess.TimeoutExpired:
        cause = f"it did not finish in {limit:.0f} s"
    except OSError as error:
        cause = str(error)
    raise CannotCompile(f"the C++ compiler {command[0]} failed ({cause.strip()})")


@functools.cache
def _load(binary: bytes, entry: str) -> ctypes.CDLL:
    """It is loaded from a private copy, which nothing can change while it runs. Either folder may forbid that."""
    causes = []
    for parent in (None, disk_cache.folder()):
        try:
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                (path := Path(folder) / "kernels.so").write_bytes(binary)
                getattr(library := ctypes.CDLL(str(path)), entry)
                return library
        except (OSError, AttributeError) as error:
            causes.append(error)
    raise CannotCompile(f"the compiled kernels cannot be loaded ({causes[0]})")
