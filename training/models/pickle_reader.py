"""Open other programs' model files. Frugan builds its own networks, and fills in the file's tensors."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from dnnlib import EasyDict, UserError
from dnnlib.errors import gist
from torch_utils.persistence import DamagedFile
from training.families import known_networks, network_class
from training.models import model_info
from training.models.formats import nvidia, projected_gan, records, rosinality, tensorflow
from training.models.formats.records import Blueprint, Record, Refused
from training.models.rebuilding import rebuild
from training.models.snapshots import NETWORKS

MAX_FILE_BYTES = 4 * 2**30
#: What a file's data of the wrong type or shape can raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def load_pickle(path: Path, names: Iterable[str], optional: Iterable[str] = ()) -> EasyDict:
    """The named networks and the entries of `model_info`. `lacking` says why an optional one is absent."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UserError(
            f"{path} has {size / 2**30:.1f} GiB, past the limit of {MAX_FILE_BYTES >> 30} for a model"
        )
    try:
        content = _by_name(records.unpickle(path.read_bytes()))
    except Refused as error:
        raise UserError(f"{path} {error}") from None
    except Exception as error:  # Damaged bytes can make an unpickler raise anything.
        raise DamagedFile(f"{path} is a truncated or damaged pickle or checkpoint ({gist(error)})") from error
    networks, required = EasyDict(model_info.checked(content, path), lacking={}), tuple(names)
    for name in (*required, *optional):
        try:
            networks[name] = _network(content, name, size)
        except Refused as error:
            if name in required:
                raise UserError(f"{path} {error}") from None
            networks.lacking[name] = f"the file {error}"
    return networks


def _by_name(content: Any) -> dict[Any, Any]:
    if isinstance(content, tuple | list) and len(content) >= 3 and _is_tensorflow(content[0]):
        return dict(zip(NETWORKS, content, strict=False))
    if isinstance(content, Record) or (isinstance(content, dict) and rosinality.G_SIGN in content):
        return {"G_ema": content}  # Inversion tools save a generator alone.
    if not isinstance(content, dict):
        raise Refused(f"is a pickle of a {type(content).__name__}, with no networks")
    content = {name: content[key] for name, key in rosinality.KEYS.items() if key in content} | content
    return {"G_ema": content["G"]} | content if "G" in content else content


def _network(content: dict[Any, Any], name: str, size: int) -> nn.Module:
    if content.get(name) is None:
        keys = ", ".join(repr(key)[:30] for key in list(content)[:6]) or "nothing"
        raise Refused(f"has no {name}: it holds {keys}")
    try:
        kind, arguments, tensors = _blueprint(content, name, size)
        network = rebuild(network_class(kind), arguments, tensors, derived=("resample_filter",))
        if isinstance(content[name], dict) and name != "D":
            rosinality.complete(network)
    except (*MALFORMED, UserError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else gist(error)
        raise Refused(f"holds a {name} of an architecture that Frugan does not have ({cause})") from error
    return network


def _blueprint(content: dict[Any, Any], name: str, size: int) -> Blueprint:
    part, is_D = content[name], name == "D"
    if isinstance(part, dict):
        records.require_stored(tensors := records.tensors_in(part), size)
        if (rosinality.D_SIGN if is_D else rosinality.G_SIGN) not in tensors:
            raise Refused(
                f"holds the bare weights of a {name} that is not rosinality's StyleGAN2, such as "
                f"{next(iter(part), '')!r:.60}; load them in their own code, and pickle the network"
            )
        mean = records.tensors_in(content).get("latent_avg")
        return rosinality.discriminator(tensors) if is_D else rosinality.generator(tensors, mean)
    origin = part.origin if isinstance(part, Record) else type(part).__name__
    if origin == records.PERSISTENT:
        return (nvidia.discriminator if is_D else nvidia.generator)(part)
    if _is_tensorflow(part):
        return (tensorflow.discriminator if is_D else tensorflow.generator)(part, size)
    if origin == (projected_gan.D_ORIGIN if is_D else projected_gan.G_ORIGIN):
        G = content["G_ema"]
        return projected_gan.discriminator(part, G, size) if is_D else projected_gan.generator(part, size)
    for kind, class_name in known_networks().items():  # Opened by a script, and pickled again.
        if origin == class_name and kind.endswith("Discriminator") == is_D:
            return Blueprint(kind, part.state.get("_arguments") or part.state["init_kwargs"], part.tensors())
    raise Refused(
        f"holds a {name} made by {origin!r:.100}, which Frugan does not know; nothing was run. "
        "Use the code that trained it"
    )


def _is_tensorflow(part: Any) -> bool:
    return isinstance(part, Record) and part.origin in tensorflow.ORIGINS
