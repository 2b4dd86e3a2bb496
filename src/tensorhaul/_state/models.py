"""Matches a model in `into` with its saved state dict."""

from collections.abc import Mapping
from typing import Any

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._fill import exports, porting
from tensorhaul._fill.fill import Fill
from tensorhaul._formats import restructuring, structure
from tensorhaul._formats.structure import Converted, TensorRef
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._read.session import LoadSession
from tensorhaul._state import conforming, containers


class ModelMatch:
    """One model's fill, and the keys that only one side has. Creation changes nothing."""

    def __init__(
        self,
        saved: Mapping[Any, Any],
        holder: FillTarget,
        session: LoadSession,
        *,
        convention: str | None,
        is_foreign: bool,
        is_for_torch: bool,
    ) -> None:
        """`convention` is the caller's. `is_foreign` if `save_state` did not write the state.

        `is_for_torch` if the model's own library transposed it as it saved.
        """
        catalog = session.catalog
        extras = holder.extras
        if convention == "flax":  # its layers need not be nested as the model's are
            saved = conforming.flattened(saved, _paths(saved))
        self.state_dict = _by_models_keys(saved, holder)
        stored = {
            key: catalog.find(item.name)
            for key, item in self.state_dict.items()
            if isinstance(item, TensorRef) and key not in extras
        }
        self._others = {
            key: item
            for key, item in self.state_dict.items()
            if key not in stored and key not in extras and not _is_random_key(item)
        }
        export, self.doubt = exports.by_layers_names(catalog.showing(stored, {}), [holder])
        stored = dict(export.tensors)

        layout = None
        not_stored: set[str] = set()
        transposed = holder.transposed_by_its_library() if is_for_torch else None
        if transposed is not None:
            stored = dict(porting.as_its_library_loads(export, transposed).tensors)
        elif convention is None:
            layout = _layout_of(self.state_dict, catalog, is_foreign)
        else:
            ported, not_stored = porting.for_model(export, holder, convention)
            stored = dict(ported.tensors)

        self.fill = Fill(holder, session, stored, convention=layout)
        self.missing = [n for n in self.fill.missing if n not in extras and n not in not_stored]
        self._unknown_tensors = [key for key in stored if key not in holder.tensors]

    def unexpected(self, is_root: bool) -> list[Any]:
        """A model that was taken out of a run has the run's plain values beside it, at the root."""
        others = [k for k, item in self._others.items() if not is_root or _is_a_models(k, item)]
        return self._unknown_tensors + others


def _by_models_keys(saved: Mapping[Any, Any], holder: FillTarget) -> dict[Any, Any]:
    """The saved entries, nested and spelt as the model's own state dict has them."""
    own = {**holder.tensors, **holder.extras}
    entries = {key: structure.without_notes(item)[0] for key, item in saved.items()}
    if any(structure.parts(item) for item in entries.values()):
        entries = conforming.flattened(entries, own)
    entries = conforming.by_models_names(entries, own)
    return containers.grouped(entries, holder.extras)


def _paths(saved: Mapping[Any, Any]) -> list[str]:
    return [".".join(map(str, path)) for path, _ in restructuring.leaves(saved)]


def _is_random_key(saved: Any) -> bool:
    """One of JAX's, which a model of another framework has no use for."""
    return isinstance(saved, Converted) and saved.kind.startswith("key:")


def _layout_of(saved: Mapping[Any, Any], catalog: Catalog, is_foreign: bool) -> str | None:
    """Whose layout a saved model has. A state may hold models of both frameworks."""
    origins = {item.framework for item in saved.values() if isinstance(item, TensorRef)}
    if not is_foreign and origins in ({"torch"}, {"paddle"}):
        return origins.pop()
    return catalog.convention()


def _is_a_models(key: Any, saved: Any) -> bool:
    return bool(structure.tensor_names(saved)) or str(key).endswith("_extra_state")
