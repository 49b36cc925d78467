"""A stage's config from its layers: the preset, then a YAML file, then flags."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from tcm_ray.config.presets import PRESETS, Preset, Settings
from tcm_ray.config.sections import STAGES, RunSettings, StageConfig, StageName, field_names
from tcm_ray.errors import TcmError, unknown
from tcm_ray.io import storage
from tcm_ray.io.documents import explain

_MAX_FILE_BYTES = 1 << 16
SETTING_NAMES = field_names(StageConfig) - {"stage"}
_LISTS = {f.name for f in dataclasses.fields(StageConfig) if isinstance(f.default, tuple)}


@functools.cache
def _adapter() -> TypeAdapter[StageConfig]:
    return TypeAdapter(StageConfig)


def validated(settings: Settings) -> StageConfig:
    try:
        return _adapter().validate_python(settings)
    except ValidationError as error:
        raise TcmError(explain(error)) from error


def changed(config: StageConfig, **changes: Any) -> StageConfig:
    """A copy with changes, checked one by one and together."""
    result = validated(vars(config) | changes)
    if conflict := result.conflict():
        raise TcmError(conflict)
    return result


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text for its field's type to read, since YAML 1.1 takes 1e-4 for a word and 010 for 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            name = str(key.value).strip().lstrip("-").replace("-", "_").lower()
            if name in mapping:
                raise TcmError(f"{name} is given twice (line {key.start_mark.line + 1})")
            mapping[name] = self.construct_object(value, deep=True)
        return mapping


def as_typed(name: str, value: Any) -> Any:
    if name not in SETTING_NAMES:
        raise unknown("setting", name, [*SETTING_NAMES, *STAGES, "preset", "sweep"])
    if not isinstance(value, str):
        return value
    if value.lower() in ("", "~", "null", "none"):
        return [] if name in _LISTS else None
    if name in _LISTS:
        return value.replace(",", " ").split()
    is_count = re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", value) and name not in ("run", "data", "init", "wandb")
    return float(value) if is_count else value.strip()


@dataclass(frozen=True)
class ConfigFile:
    """Top-level keys act like flags. A section named after a stage sets that stage, whichever command trains it."""

    preset: str | None = None
    top: Settings = field(default_factory=dict)
    sections: dict[str, Settings] = field(default_factory=dict)
    sweep: Settings = field(default_factory=dict)

    @classmethod
    def read(cls, location: str) -> "ConfigFile":
        text = storage.read(location, length=_MAX_FILE_BYTES + 1)
        try:
            if len(text) > _MAX_FILE_BYTES:
                raise TcmError(f"larger than the limit of {_MAX_FILE_BYTES >> 10} KB")
            content = _mapping(yaml.load(text, _TextLoader), "the file")
            preset, sweep = content.pop("preset", None), _mapping(content.pop("sweep", None), "sweep")
            sections: dict[str, Settings] = {stage: _settings(content.pop(stage, None), stage) for stage in STAGES}
            return cls(str(preset) if preset else None, _settings(content, "the file"), sections, sweep)
        except (yaml.YAMLError, RecursionError) as error:
            raise TcmError(f"{location}: not valid YAML: {' '.join(str(error).split())[:300]}") from error
        except TcmError as error:
            raise TcmError(f"{location}: {error}") from error


def _mapping(content: Any, name: str) -> Settings:
    if content and not isinstance(content, dict):
        raise TcmError(f"{name} must hold `setting: value` lines")
    return content or {}


def _settings(content: Any, name: str) -> Settings:
    return {key: as_typed(key, value) for key, value in _mapping(content, name).items()}


@dataclass(frozen=True)
class Layers:
    preset_name: str
    file: ConfigFile

    @property
    def preset(self) -> Preset:
        if self.preset_name not in PRESETS:
            raise unknown("preset", self.preset_name, PRESETS)
        return PRESETS[self.preset_name]()

    def _settings(self, stage: StageName, top: Settings) -> Settings:
        base = {"run": f"runs/{self.preset_name}", **self.preset.shared, **self.preset.stages[stage]}
        return base | top | self.file.sections.get(stage, {}) | {"stage": stage}

    def before_flags(self, stage: StageName) -> StageConfig:
        return validated(self._settings(stage, self.file.top))

    def earlier(self, stage: StageName, later: StageConfig) -> StageConfig:
        """The config of a stage that has to be trained first. It shares the later one's run settings."""
        shared = {name: getattr(later, name) for name in field_names(RunSettings)}
        return changed(validated(self._settings(stage, shared)))


def to_yaml(config: StageConfig, preset: str, leave_out: Iterable[str] = ()) -> bytes:
    """A file that --config takes."""
    settings = _adapter().dump_python(config, mode="json", exclude={"stage", *leave_out})
    return yaml.safe_dump({"preset": preset} | settings, sort_keys=False, default_flow_style=None).encode()
