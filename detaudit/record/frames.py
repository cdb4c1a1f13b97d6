"""Turns Python frames into stacks, and tells the user's code from libraries."""

import dis
import functools
import importlib.util
import linecache
import os
import sysconfig
from collections.abc import Callable, Iterable
from types import CodeType, FrameType

import detaudit
from detaudit.record.installed import is_in_package_folder, is_installed
from detaudit.terms import Frame
from detaudit.trace.sites import TASK_LOOPS

_PACKAGE = os.path.dirname(detaudit.__file__) + os.sep
_FIXES = os.path.join(_PACKAGE, "fixes") + os.sep
_HOLDER = os.path.join(_PACKAGE, "record", "lines", "holder.py")
_STDLIB = tuple({os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep})
# Inductor keeps the code that it generates in a folder whose name begins with this.
_GENERATED = f"{os.sep}torchinductor_"
# Every module call or op has frames in these files, and they tell a reader nothing.
_HIDDEN_FILES = tuple(
    os.path.join("torch", *name.split("/"))
    for name in ("nn/modules/module.py", "_ops.py", "utils/_contextlib.py", "autograd/graph.py", "_compile.py")
)
# A file name in angle brackets belongs to generated code, unless it begins with one of these.
_INTERACTIVE = ("<ipython", "<stdin")
# A function's decorators are taken to span fewer lines than this.
_MOST_DECORATOR_LINES = 20
_LONGEST_SOURCE = 500


def is_own(file: str) -> bool:
    """Return whether this file is detaudit's own. The drop-ins in `fixes` are not, since programs call them."""
    return file.startswith(_PACKAGE) and not file.startswith(_FIXES)


def _is_shown(file: str) -> bool:
    return not is_own(file) and not file.endswith(_HIDDEN_FILES) and not file.startswith("<frozen")


def is_stdlib(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(_STDLIB) and not is_in_package_folder(file))


@functools.cache
def _intermediaries() -> tuple[str, ...]:
    """Return the path prefixes of code that reads a tensor for its caller: the recorder, tensor methods and NumPy."""
    found = [os.path.dirname(__file__) + os.sep]
    for package, file in (("torch", "_tensor.py"), ("numpy", "")):
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:
            found.append(os.path.join(os.path.dirname(spec.origin), file))
    return tuple(found)


def true_caller(frame: FrameType | None) -> FrameType | None:
    """Return the first frame, from `frame` outward, that does not merely read a tensor for its caller."""
    while frame is not None and frame.f_code.co_filename.startswith(_intermediaries()):
        frame = frame.f_back
    return frame


def behind_probe(frame: FrameType) -> FrameType:
    """Return the program's frame if `frame` only makes a probed call for it, and else `frame` itself."""
    probe = frame.f_back
    if frame.f_code.co_name != "pass_on" or probe is None or probe.f_code.co_filename != _HOLDER:
        return frame
    return probe.f_back or frame


def task_of(frame: FrameType | None) -> FrameType | None:
    """Return the outermost frame of the pool's task that `frame` is part of, or None outside such a task."""
    outermost = None
    while frame is not None:
        file = frame.f_code.co_filename
        if file.endswith(TASK_LOOPS) and frame.f_code.co_name.endswith("worker"):
            return outermost
        if not is_stdlib(file) and not is_own(file):
            outermost = frame
        frame = frame.f_back
    return None


def arguments_of(frame: FrameType) -> list[object]:
    """Return the current values of a frame's positional parameters."""
    code = frame.f_code
    return [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]


class Frames:
    """Builds the stacks that a trace holds, and decides which files are the user's own code."""

    def __init__(self, user_paths: tuple[str, ...] = ()) -> None:
        self._user_paths = user_paths
        self._is_user: dict[str, bool] = {}
        self._frames: dict[tuple[str, int, str], Frame] = {}
        # Stacks leave out this frame and its callers.
        self.root: FrameType | None = None
        # Torch's folder is added once torch is imported, since a source checkout would look like the user's code.
        self.libraries: tuple[str, ...] = (_PACKAGE,)

    def is_user(self, file: str) -> bool:
        known = self._is_user.get(file)
        if known is None:
            known = file.startswith(self._user_paths) or not self._is_library(file)
            self._is_user[file] = known
        return known

    def stack(self, frame: FrameType | None, stop: FrameType | None = None) -> tuple[Frame, ...]:
        """Return the frames from just inside `stop` down to `frame`, outermost first."""
        found = []
        while frame is not None and frame is not stop and frame is not self.root:
            file = frame.f_code.co_filename
            if _is_shown(file):
                found.append(self._frame(frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno))
            frame = frame.f_back
        return tuple(reversed(found))

    def traced(self, frames: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
        """Convert a stack that a compiler kept as (file, line, function) tuples."""
        return tuple(self._at(file, line, function) for file, line, function in frames if _is_shown(file))

    def definition(self, function: Callable[..., object]) -> tuple[Frame, ...]:
        """Return the `def` line of a function, as a stack of at most one frame."""
        code = _code_of(function)
        if code is None:
            return ()
        return (self._frame(code, code.co_firstlineno),)

    def ending(self, function: Callable[..., object]) -> tuple[Frame, ...]:
        """Like `definition`, but give the `return` line if the function has only one."""
        code = _code_of(function)
        if code is None:
            return ()
        return (self._frame(code, _return_line(code)),)

    def by_user(self, frame: FrameType | None) -> bool:
        """Return whether the user's own code asked for what `frame` does."""
        caller = true_caller(frame)
        return caller is not None and self.is_user(caller.f_code.co_filename)

    def is_importing(self, frame: FrameType | None) -> bool:
        """Return whether `frame` runs as part of importing a library."""
        while frame is not None and not self.is_user(frame.f_code.co_filename):
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
                return True
            frame = frame.f_back
        return False

    def _is_library(self, file: str) -> bool:
        if file.startswith("<") and not file.startswith(_INTERACTIVE):
            return True
        if is_stdlib(file) or file.startswith(self.libraries):
            return True
        return _GENERATED in file or is_installed(file)

    def _frame(self, code: CodeType, line: int) -> Frame:
        # A function's first line is its decorator's, and compiled code reports that line throughout. Show the `def`.
        if line == code.co_firstlineno and code.co_name != "<module>":
            line = _line_after_decorators(code.co_filename, line)
        return self._at(code.co_filename, line, code.co_name)

    def _at(self, file: str, line: int, function: str) -> Frame:
        key = (file, line, function)
        if key not in self._frames:
            user = self.is_user(file)
            source = ""
            if user:
                source = linecache.getline(file, line).rstrip()[:_LONGEST_SOURCE]
            path = file if file.startswith("<") else os.path.abspath(file)
            self._frames[key] = Frame(file=path, line=line, function=function, source=source, user=user)
        return self._frames[key]


def _line_after_decorators(file: str, first: int) -> int:
    """Return the `def` line of the function that starts at line `first`, or `first` if that is not a decorator."""
    if linecache.getline(file, first).lstrip().startswith("@"):
        for line in range(first, first + _MOST_DECORATOR_LINES):
            if linecache.getline(file, line).lstrip().startswith("def "):
                return line
    return first


def _code_of(function: Callable[..., object]) -> CodeType | None:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return getattr(function, "__code__", None)


@functools.cache
def _return_line(code: CodeType) -> int:
    """Return the only line at which the code returns, or its first line if there are several."""
    offsets = [step.offset for step in dis.get_instructions(code) if step.opname.startswith("RETURN_")]
    lines = set()
    for start, end, line in code.co_lines():
        if line and any(start <= offset < end for offset in offsets):
            lines.add(line)
    if len(lines) == 1:
        return lines.pop()
    return code.co_firstlineno
