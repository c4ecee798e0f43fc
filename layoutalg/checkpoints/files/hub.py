"""Models on the Hugging Face Hub. Only the weights that will be read are downloaded."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from layoutalg.checkpoints.files import locating, side_files
from layoutalg.checkpoints.files.locating import CONFIG, MODELOPT_FILE, Found, NotFound
from layoutalg.errors import CheckpointError

_ID = r"(?P<repository>\w[\w.-]*/[\w.-]+)"
_URI = re.compile(rf"hf://{_ID}(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<inside>.*))?")


class Address(NamedTuple):
    repository: str
    revision: str | None
    inside: str = ""
    """A file or a folder of the repository."""


def parse_address(source: object, revision: str | None) -> Address | None:
    """Only a string is a model id, and not one that looks like a mistyped path."""
    if not isinstance(source, str):
        return None
    if uri := _URI.fullmatch(source):
        revision = revision or unquote(uri["revision"] or "") or None
        return Address(uri["repository"], revision, (uri["inside"] or "").strip("/"))
    is_a_file = source.endswith((*locating.READABLE, *locating.PICKLES, ".json"))
    return Address(source, revision) if re.fullmatch(_ID, source) and not is_a_file else None


def download(at: Address) -> Found:
    """Fetch a model's files, or take them from the cache if the Hub does not list them in time."""
    import huggingface_hub as hub

    try:
        try:
            timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
            info = hub.HfApi().model_info(at.repository, revision=at.revision, timeout=timeout)
        except Exception:
            with suppress(OSError):
                return _find_in_cache(at)
            raise
        return _fetch_files(at, info)
    except CheckpointError:
        raise
    except Exception as error:  # the Hub's client and its HTTP library have no common base
        raise NotFound(
            f"there is no file or folder {at.repository!r}, and it could not be downloaded from "
            f"Hugging Face ({type(error).__name__}: {' '.join(str(error).split())})"
        ) from error


def _fetch_files(at: Address, info: Any) -> Found:
    import huggingface_hub as hub

    listing = [file.rfilename for file in info.siblings or ()]
    listing = listing or hub.HfApi().list_repo_files(at.repository, revision=info.sha)
    is_file = at.inside in listing
    folder = at.inside.rpartition("/")[0] if is_file else at.inside
    start = f"{folder}/" if folder else ""
    held = [name.removeprefix(start) for name in listing if name.startswith(start)]
    root = f"hf://{at.repository}" + (f"@{quote(at.revision, safe='')}/" if at.revision else "/")
    if not held:
        raise locating.offer_choices(root, f"has no {folder!r}; it has", listing)

    def fetch(name: str, revision: str | None = info.sha) -> Path:
        return Path(hub.hf_hub_download(at.repository, start + name, revision=revision))

    promised: dict[str, str] = {}
    if not is_file:
        promised, weights = locating.choose_weights([n for n in held if "/" not in n], fetch)
        _check_one_model(root + start, weights, held)
    elif at.inside.endswith(locating.READABLE):
        weights = locating.list_shards(PurePosixPath(at.inside).name)
    else:
        raise NotFound(f"{at.inside!r} is not a .safetensors or .gguf file, and no other is opened")
    # The weights come last, so that a cache that holds them holds their config too.
    for name in [*filter(side_files.may_be_needed, held), *weights]:
        local = fetch(name).parents[name.count("/")]
    fetch(weights[0], at.revision)  # which records the revision's commit for use offline
    elsewhere = tuple(name for name in held if not (local / name).exists())
    files = locating.check_present(local, weights)
    return Found(local, files, promised, not is_file, elsewhere, root + start)


def _check_one_model(prefix: str, weights: list[str], held: list[str]) -> None:
    """A repository of GGUF files holds the same model many times, at different sizes."""
    if not weights:
        raise locating.explain_no_weights(prefix, held)
    firsts = sorted({locating.list_shards(name)[0] for name in held if name.endswith(".gguf")})
    if weights[0].endswith(".gguf") and len(firsts) > 1:
        raise locating.offer_choices(prefix, "holds several GGUF files", firsts)


def _find_in_cache(at: Address) -> Found:
    from huggingface_hub import snapshot_download

    configs = [str(PurePosixPath(at.inside, name)) for name in (CONFIG, MODELOPT_FILE)]
    root = snapshot_download(
        at.repository, revision=at.revision, allow_patterns=configs, local_files_only=True
    )
    if not Path(root, at.inside).exists():
        raise FileNotFoundError(at.inside)
    return locating.find(Path(root, at.inside))
