"""A catalog in which each quantised weight stands once, as its values."""

import msgspec

from tensorhaul._catalog.catalog import Catalog, Quantized
from tensorhaul._common.dtypes import DType
from tensorhaul._common.errors import UnsupportedError
from tensorhaul._common.messages import Advice, listing, printable, quote
from tensorhaul._common.threads import for_each
from tensorhaul._compute.arithmetic import rounded
from tensorhaul._compute.decoding import Blocks
from tensorhaul._formats.base import damaged_tensor
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._kernels.blocks import UNPACKERS
from tensorhaul._quantization import config, plain_name, schemes, stored_scales
from tensorhaul._quantization.parts import MisfitError, Parts
from tensorhaul._read.leaves import expression_of
from tensorhaul._read.scales import NOT_QUANTISED

_AS_STORED = Advice("dequantize=False", "--no-dequantize")
_OF_CODES = ("weight", "weight_packed", "_blocks")
_OF_THE_CACHE = (".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".k_zero_point", ".v_zero_point")


def of_blocks(catalog: Catalog, io: str) -> Catalog:
    tensors, quantized = dict(catalog.tensors), {}
    for name, kind in (entry for file in catalog.files for entry in file.table.blocks.items()):
        stored = catalog.tensors[name]
        values = Blocks(expression_of(catalog, stored, io), kind)
        quantized[name] = Quantized(kind.name, stored.nbytes)
        if kind.name in UNPACKERS:
            tensors[name] = StoredTensor.computed(name, values, stored.file, stored.offset)
        else:
            cause = f"it is {kind.name}, which is not decoded"
            tensors[name] = _refused(msgspec.structs.replace(stored, shape=values.shape), cause)
    (view := catalog.showing(tensors, catalog.ties)).quantized = quantized
    return view


def of_scheme(catalog: Catalog, io: str) -> Catalog:
    settings, dtype = config.read(catalog)
    scales = stored_scales(catalog)
    if settings is None and any(".quant_state.bitsandbytes__" in n for n in catalog.tensors):
        settings = {"quant_method": "bitsandbytes"}
    if settings is None and not scales:
        return catalog
    if settings is None:
        raise UnsupportedError(
            f"{printable(catalog.name)}: {listing(scales, 3)} look like the scales of quantised "
            "weights, but no config.json beside it has a quantization_config; put the model's "
            "there, or pass " + _AS_STORED
        )
    try:
        decode = schemes.decoder_for(settings)
    except MisfitError as error:
        cure = "; load it with its own library, or pass " + _AS_STORED
        raise UnsupportedError(f"{printable(catalog.name)}: {error}" + cure) from None

    layers: dict[str, list[StoredTensor]] = {}
    for name, tensor in catalog.tensors.items():
        layers.setdefault(plain_name(name), []).append(tensor)
    suspects, made = set(map(plain_name, scales)), dict[str, StoredTensor]()
    quantized: dict[str, Quantized] = {}

    def make(name: str) -> None:
        stored = layers[name]
        first = msgspec.structs.replace(max(stored, key=lambda t: t.nbytes), name=name)
        try:
            parts = Parts(catalog, name, stored, io)
            scheme, values = decode(parts)
            parts.check_all_used()
        except MisfitError as error:
            made[name] = _refused(first, str(error))
        else:
            made[name] = StoredTensor.computed(
                name, rounded(values, dtype), first.file, first.offset
            )
            quantized[name] = Quantized(scheme, sum(tensor.nbytes for tensor in stored))

    # Some schemes store a weight's shape as a tensor, which takes a request to a server.
    threads = min((store.tuning().threads for store in catalog.stores.values()), default=1)
    names = [name for name, stored in layers.items() if name in suspects or _is_coded(stored)]
    for_each(names, lambda: make, threads if threads > 8 else 1)
    tensors = {}
    for name, tensor in catalog.tensors.items():
        if (plain := plain_name(name)) in made:
            tensors[plain] = made[plain]
        elif not name.endswith(_OF_THE_CACHE):
            tensors[name] = tensor
    kept = tensors.keys() - made.keys()
    view = catalog.showing(tensors, {a: b for a, b in catalog.ties.items() if {a, b} <= kept})
    view.quantized = quantized
    return view


def _is_coded(stored: list[StoredTensor]) -> bool:
    """Without its scales, such a weight is refused, and not passed on as if it were values."""
    return any(
        tensor.name.endswith(".act.scales")
        or (tensor.name.endswith(_OF_CODES) and tensor.dtype not in NOT_QUANTISED)
        for tensor in stored
    )


def _refused(tensor: StoredTensor, cause: str) -> StoredTensor:
    where = f"{printable(tensor.file)}: tensor {quote(tensor.name)}"
    cure = "; select the other tensors, or get what is stored with " + _AS_STORED
    error = UnsupportedError(f"{where}: {cause}" + cure)
    return damaged_tensor(tensor.name, DType.F32, tensor.shape, tensor.file, error, cause)
