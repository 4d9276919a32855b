"""Uploading an export to the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from reroll.commands.export_folder import MODEL_FILES, SHARD_NUMBER, listed_files
from reroll.errors import InputError, RerollError, first_line
from reroll.models.saving.originals import TOKENIZER_FILES
from reroll.terminal import log

# An upload only adds files. These are deleted in the same commit, since they would be loaded with the new ones.
_EARLIER_FILES = [
    *MODEL_FILES,
    "pytorch_model.bin",
    f"pytorch_model-{SHARD_NUMBER}.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
    *TOKENIZER_FILES,
]


def check_repository(repository: str) -> None:
    """Raise an InputError unless this is a valid name for a repository on the Hub."""
    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise InputError(f"push: {first_line(error)}. Write it as owner/name.") from None


def push(folder: Path, repository: str, private: bool, is_explicit: bool) -> str:
    """Upload the files of the export in `folder` to the Hub, and return the repository's URL.

    `is_explicit` says that the user gave `private`, and that it is not just the default.
    """
    try:
        hub = HfApi()
        url = hub.create_repo(repository, private=private, exist_ok=True)
        # A repository that was already there stays as it was.
        if private and not hub.repo_info(url.repo_id).private:
            _object_to_public(folder, repository, is_explicit)
        hub.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            allow_patterns=listed_files(folder),
            delete_patterns=_EARLIER_FILES,
            commit_message="Upload a model trained with reroll",
        )
    except RerollError:
        raise
    except Exception as error:
        raise RerollError(
            f"The export is in {folder}, but the upload to {repository} failed: {first_line(error)}. "
            "Check the name, and log in with `hf auth login`."
        ) from None
    return str(url)


def _object_to_public(folder: Path, repository: str, is_explicit: bool) -> None:
    """Refuse an upload to a public repository if the user asked for a private one, and else warn of it."""
    if is_explicit:
        raise InputError(
            f"private: {repository} already exists and is public, so nothing was uploaded. The export is in "
            f"{folder}. Make the repository private in its settings, name another, or pass --no-private."
        )
    log.warning(
        "%s already exists and is public, so anyone will be able to read this model. --private refuses that.",
        repository,
    )
