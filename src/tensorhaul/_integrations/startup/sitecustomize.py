"""`tensorhaul run` puts this folder first on PYTHONPATH, so that every Python imports this file.

Any Python may meet it, an old one or one without tensorhaul. Until a process asks for a package
that we stand in for, nothing of ours is imported.
"""

import os
import sys

_PACKAGES = ("safetensors", "fastsafetensors")


class _OnFirstUse:
    """It stays among the finders once it has acted, since its caller is going through them."""

    acted = False

    def find_spec(self, name: str, *_: object) -> object:
        if name in _PACKAGES and self._install():
            return sys.meta_path[0].find_spec(name, None)
        return None

    def find_distributions(self, context: object) -> "list[object]":
        if getattr(context, "name", None) in _PACKAGES:
            self._install()
        return []

    def _install(self) -> bool:
        if self.acted:
            return False
        self.acted = True
        try:
            from tensorhaul import install

            install()
        except Exception as error:
            sys.stderr.write(f"tensorhaul: {sys.executable} is not switched over: {error!r}\n")
            return False
        return True


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    this_module = sys.modules.pop(__name__)
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    sys.meta_path.insert(0, _OnFirstUse())  # type: ignore[arg-type]
    try:
        __import__("sitecustomize")  # the one that this hides, if there is one
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    _start()
