"""Models on the Hugging Face Hub. Only the weights that will be read are downloaded."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote, unquote

from layoutalg.checkpoints import companions, finding
from layoutalg.checkpoints.finding import CONFIG, Found, NotFound
from layoutalg.checkpoints.stated import MODELOPT_FILE
from layoutalg.errors import CheckpointError

_ID = r"(?P<repository>\w[\w.-]*/[\w.-]+)"
_URI = re.compile(rf"hf://{_ID}(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<inside>.*))?")


class Address(NamedTuple):
    repository: str
    revision: str | None
    inside: str = ""
    """A file or a folder of the repository."""


def address(source: object, revision: str | None) -> Address | None:
    """Only a string is a model id, and not one that looks like a mistyped path."""
    if not isinstance(source, str):
        return None
    if uri := _URI.fullmatch(source):
        inside = (uri["inside"] or "").strip("/")
        return Address(
            uri["repository"], revision or unquote(uri["revision"] or "") or None, inside
        )
    is_a_file = source.endswith((*finding.READABLE, *finding.PICKLES, ".json"))
    return Address(source, revision) if re.fullmatch(_ID, source) and not is_a_file else None


def download(at: Address) -> Found:
    import huggingface_hub as hub

    with _explained(at):
        try:
            info = hub.HfApi().model_info(at.repository, revision=at.revision or "main")
            listing = [file.rfilename for file in info.siblings or ()]
            listing = listing or hub.HfApi().list_repo_files(at.repository, revision=info.sha)
        except hub.errors.RevisionNotFoundError:
            raise
        except Exception:
            if cached := _cached(at):
                return cached
            raise

        is_file = at.inside in listing
        folder = at.inside.rpartition("/")[0] if is_file else at.inside
        start = f"{folder}/" if folder else ""
        held = [name.removeprefix(start) for name in listing if name.startswith(start)]

        def fetch(name: str) -> Path:
            return Path(hub.hf_hub_download(at.repository, start + name, revision=info.sha))

        revision = f"@{quote(at.revision, safe='')}" if at.revision else ""
        prefix = f"hf://{at.repository}{revision}/{start}"
        if not held:
            raise finding.one_of(prefix.removesuffix(start), f"has no {folder!r}; it has", listing)
        promised: dict[str, str] = {}
        if is_file:
            weights = _with_its_fellows(PurePosixPath(at.inside).name)
        else:
            promised, weights = finding.chosen([n for n in held if "/" not in n], fetch)
            _check_one_model(prefix, weights, held)
        wanted = {*weights, *filter(companions.may_be_needed, held)}
        patterns = [glob.escape(start + name) for name in sorted(wanted)]
        root = hub.snapshot_download(at.repository, revision=at.revision, allow_patterns=patterns)
    local = Path(root, folder)
    elsewhere = tuple(name for name in held if not (local / name).exists())
    return Found(local, finding.present(local, weights), promised, not is_file, elsewhere, prefix)


def _with_its_fellows(name: str) -> list[str]:
    if not name.endswith(finding.READABLE):
        raise NotFound(f"{name!r} is not a .safetensors or .gguf file, and no other is opened")
    return finding.whole_set(name)


def _check_one_model(prefix: str, weights: list[str], held: list[str]) -> None:
    """A repository of GGUF files holds the same model many times, at different sizes."""
    if not weights:
        raise finding.nothing_to_open(prefix, held)
    firsts = sorted({finding.whole_set(name)[0] for name in held if name.endswith(".gguf")})
    if weights[0].endswith(".gguf") and len(firsts) > 1:
        raise finding.one_of(prefix, "holds several GGUF files", firsts)


def _cached(at: Address) -> Found | None:
    """What an earlier download left, for when the Hub does not answer."""
    from huggingface_hub import snapshot_download

    with suppress(OSError):
        root = snapshot_download(
            at.repository,
            revision=at.revision,
            allow_patterns=[str(PurePosixPath(at.inside, n)) for n in (CONFIG, MODELOPT_FILE)],
            local_files_only=True,
        )
        if Path(root, at.inside).exists():
            return finding.find(Path(root, at.inside))
    return None


@contextmanager
def _explained(at: Address) -> Iterator[None]:
    """The errors of the Hub's client and of its HTTP library have no common base."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        said = " ".join(str(error).split())
        raise NotFound(f"{_cause(error, at)} ({type(error).__name__}: {said})") from error


def _cause(error: BaseException, at: Address) -> str:
    from huggingface_hub import errors

    name = repr(at.repository)
    missing = f"there is no file or folder {name}"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated; ask for access on its page, then log in with `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {at.revision!r}; its page lists its branches and tags"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{missing}, and no such model could be downloaded from Hugging Face; "
            "if it is private, log in with `hf auth login`"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{missing} or cached model, and offline mode is on; unset HF_HUB_OFFLINE"
    if isinstance(error, errors.HfHubHTTPError):
        is_passing = error.response.status_code == 429 or error.response.status_code >= 500
        return f"Hugging Face did not send {name}" + "; retry later" * is_passing
    if type(error).__name__.startswith(("Connect", "Proxy")):
        return f"{missing} or cached model, and Hugging Face cannot be reached; if offline, retry"
    if isinstance(error, OSError) and error.filename:
        return f"{name} cannot be stored in Hugging Face's cache"
    return f"the download of {name} was cut off; retry, and the finished files are kept"
