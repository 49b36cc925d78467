"""`--dry-run`: the settings that a call would train with, and what that would cost."""

from collections.abc import Iterator

from tcm_ray.config import values
from tcm_ray.config.config import Config
from tcm_ray.data.shards import Shards
from tcm_ray.errors import TcmError
from tcm_ray.models import model_folder
from tcm_ray.models.spec import BackboneSpec
from tcm_ray.training import checks, commits, run_data, run_folder
from tcm_ray.training.chain import Chain, Link
from tcm_ray.training.plan import new_backbone
from tcm_ray.training.starts import Starts


def describe(config: Config, stage: str | None, restart: bool, record_in: str | None = None) -> Iterator[str]:
    """Lines that are a config file, with the rest as comments. Nothing is written to the run."""
    chain = Chain(config, stage, restart, record_in)
    links = [chain.named()]
    notes = []
    model = None
    spec: BackboneSpec | None = None
    shown = links[-1].config
    with Starts() as starts:
        try:
            run_folder.check_is_ours(chain.run)
            links = chain.links(starts.describe)
            model = starts.of(links[0], chain.folder_of(links[0]))
            if folder := run_data.prepared_folder(links[-1].config):
                last = checks.plan_chain(chain, links, folder, Shards(folder).manifest, model)[-1]
                spec = last.info.backbone
                shown = values.changed(last.config, data=shown.data, init=shown.init)
        except TcmError as error:
            notes.append(f"this would be refused: {error}")
        spec = spec or _expected_backbone(links, model, notes)
    from tcm_ray.training import forecast

    yield from values.to_yaml(shown, chain.preset).decode().splitlines()
    colour = "grey" if spec.channels == 1 else "RGB"
    notes.append(f"a {spec.kind} for {spec.size}×{spec.size} {colour} images, with {spec.classes or 'no'} classes")
    for link in (link for link in links if link is links[-1] or not link.is_finished):
        is_own = chain.folder_of(link) == link.config.folder and not link.discarded
        commit = commits.newest(link.config.folder) if is_own else None
        lines = forecast.describe(link.config, spec, commit.step if commit else 0)
        notes += [f"{link.config.stage} {line}" for line in lines]
    yield from (f"# {line}" for note in notes for line in note.splitlines())


def _expected_backbone(links: list[Link], model: str | None, notes: list[str]) -> BackboneSpec:
    """Where no plan could be made: the starting model's, or a new one for what a look at the source finds."""
    first = next((link for link in links if not link.is_finished), links[-1]).config
    start = model or run_folder.start_of(first)
    if start and model_folder.holds_model(start):
        return model_folder.read_info(start).backbone
    config = links[-1].config
    try:
        size, channels, classes = run_data.expected_shape(config)
    except TcmError as error:
        size = config.size or 32
        channels = 3
        classes = 0
        notes.append(f"the data's shape is a guess, since it was not read: {error}")
    return new_backbone(first, size, channels, classes if config.conditional else 0)
