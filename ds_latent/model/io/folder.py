"""The model folder: JSON and safetensors only.

ds_latent.json      format, library versions, ModelSettings
policy/             a Hugging Face model and tokenizer; heads.safetensors has its parts' weights
explainer/          the same, optional; heads.safetensors has the projection, if there is one
seen.safetensors    hashes of the questions that it was trained on
method.safetensors  the weights of the last run's method and loss terms, if they have any
"""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from ds_latent.common import files
from ds_latent.common.errors import UserError, first_line
from ds_latent.config.loading import flat_settings
from ds_latent.config.schema import ModelConfig
from ds_latent.data.seen import SEEN
from ds_latent.model.explainer import Explainer
from ds_latent.model.io.names import EXPLAINER, FORMAT, MANIFEST, METHOD_WEIGHTS, POLICY
from ds_latent.model.io.saving import Weights, save_weights
from ds_latent.model.io.weights import HEADS, LM_PREFIX, heads_of, load_heads, load_lm
from ds_latent.model.policy import ATTRIBUTES, Policy
from ds_latent.model.settings import ModelSettings, recorded_matcher
from ds_latent.model.spec import ModelSpec, loading
from ds_latent.model.stop_rules import StopHead


def is_model_folder(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def explainer_source(model: ModelConfig) -> str:
    """The LM that a new explainer starts from."""
    own = str(Path(model.path, POLICY)) if is_model_folder(Path(model.path)) else model.path
    return model.explainer or own


def refuse_run_folder(folder: Path) -> None:
    if is_model_folder(folder / "model"):
        raise UserError(f"{folder} is a run folder; its model is {folder / 'model'}")
    if (folder / "run.json").is_file() or (folder / "checkpoint.json").is_file():
        raise UserError(
            f"{folder} is not a model folder; `ds-latent export {folder} OUT` makes one"
        )


def fetch(source: Path) -> Path:
    """`source` itself, or the hub's model folder of that name."""
    if not files.may_be_hub_name(name := str(source)):
        return source
    try:
        # The manifest first, so that some other model is not downloaded in vain.
        hf_hub_download(name, MANIFEST)
        return Path(snapshot_download(name))
    except Exception as error:
        raise UserError(
            f"{name} is no folder here, and no ds-latent model on the hub: {first_line(error)}"
        ) from None


def read_settings(folder: Path) -> ModelSettings:
    if not is_model_folder(folder):
        refuse_run_folder(folder)
        reason = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
        raise UserError(f"{folder} is not a model folder: {reason}")
    with loading(folder / MANIFEST):
        settings = files.read_manifest(folder / MANIFEST, FORMAT)["settings"]
        run = folder.resolve().parent
        # Before format 3, only the run that holds the model names its matcher.
        if (
            "matcher" not in settings
            and folder.resolve().name == "model"
            and (run / "run.json").exists()
        ):
            config = flat_settings(run / "config.yaml") if (run / "config.yaml").exists() else {}
            settings["matcher"] = recorded_matcher(config.get("reward.matcher"))
        return ModelSettings(**settings)


def read_spec(folder: Path) -> ModelSpec:
    """Without its outside parts, which only the user can give."""
    return ModelSpec.read(folder, read_settings(folder))


def read_policy(folder: Path, spec: ModelSpec, replaced: Collection[str] = ()) -> Policy:
    """`replaced` are the kinds of part that `spec` has in place of the folder's."""
    policy = Policy(load_lm(folder / POLICY), spec)
    if "stop_rule" in replaced and isinstance(policy.stop_head, StopHead):
        policy.stop_head.start_patient()
    load_heads(policy, folder / POLICY, tuple(f"{ATTRIBUTES[kind]}." for kind in replaced))
    return policy.eval()


def read_explainer(folder: Path, latent_width: int) -> Explainer:
    explainer = Explainer(load_lm(folder / EXPLAINER), latent_width)
    load_heads(explainer, folder / EXPLAINER)
    return explainer.eval()


def write_weights(folder: Path, weights: Weights) -> None:
    """Write a policy's or an explainer's weights into its subfolder."""
    heads = heads_of(weights)
    lm = {name.removeprefix(LM_PREFIX): t for name, t in weights.items() if name not in heads}
    for name, content in (("model.safetensors", lm), (HEADS, heads)):
        if content:
            save_weights(content, folder / name)


@contextmanager
def writing_model_folder(folder: Path, settings: ModelSettings) -> Iterator[Path]:
    """Yields a draft to fill, which then replaces the model in `folder`, if there is one."""
    folder = folder.resolve()
    if (
        folder.exists()
        and not is_model_folder(folder)
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise UserError(f"{folder} exists and is not a model folder; choose a new or empty one")
    with files.drafting(folder) as draft:
        yield draft
        files.write_manifest(draft / MANIFEST, FORMAT, {"settings": asdict(settings)})
        if folder.exists():
            _copy_users_files(folder, draft)


def _copy_users_files(folder: Path, draft: Path) -> None:
    """What a user put beside the old model stays."""
    ours = [MANIFEST, POLICY, EXPLAINER, SEEN, METHOD_WEIGHTS]
    shutil.copytree(
        folder,
        draft,
        symlinks=True,
        ignore=lambda parent, _: ours if Path(parent) == folder else [],
        dirs_exist_ok=True,
    )
