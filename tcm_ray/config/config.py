"""The settings of a whole run: a preset, and what is set over it."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, Self

from tcm_ray.config import values, yaml_text
from tcm_ray.config.sections import SETTING_NAMES, SHARED, Settings, StageConfig
from tcm_ray.errors import TcmError, unknown
from tcm_ray.io import storage
from tcm_ray.method import objectives

USUAL_PRESET = "digits"
_PRESET_FOLDER = resources.files("tcm_ray.config") / "presets"
PRESETS = sorted(file.name.removesuffix(".yaml") for file in _PRESET_FOLDER.iterdir())


@dataclass(frozen=True)
class Config:
    """What was asked for. Make one with `from_preset`, `from_file` or `from_run`, whose keywords are the YAML keys.

    A keyword named after a stage, such as `stage1={"max_steps": 800}`, sets that stage. The others set the stages
    that a call names.
    """

    preset: str | None = None
    settings: Settings = field(default_factory=dict)
    stages: dict[str, Settings] = field(default_factory=dict)
    sweep: Settings = field(default_factory=dict)
    flags: Settings = field(default_factory=dict)  # a command's, which override even a stage's section
    is_file: bool = False

    @classmethod
    def from_preset(cls, name: str, /, **settings: Any) -> Self:
        """A preset with these settings over it."""
        return cls().changed(**{"preset": name} | settings)

    @classmethod
    def from_run(cls, run: storage.Location, /, **settings: Any) -> Self:
        """The settings that a run folder has recorded, with these over them."""
        return cls().changed(**settings | {"run": run})

    @classmethod
    def from_file(cls, location: storage.Location, /, **settings: Any) -> Self:
        """A YAML file's settings, with these over them."""
        location = storage.absolute(location)
        text = storage.read(location, length=yaml_text.MAX_BYTES + 1)
        try:
            config = cls._parsed(text)
        except TcmError as error:
            raise TcmError(f"{location}: {error}") from error
        return config.changed(**settings)

    @classmethod
    def _parsed(cls, text: bytes) -> Self:
        content = _mapping(yaml_text.load(text, {*SETTING_NAMES, *objectives.stages(), "sweep"}), "the file")
        for part in (content, *content.values()):
            if isinstance(part, dict) and isinstance(part.get("backbone_arguments"), dict):
                part["backbone_arguments"] = _as_json(part["backbone_arguments"])
        return cls(is_file=True).changed(**content)

    def changed(self, **settings: Any) -> Self:
        """A copy with these settings over its own."""
        preset = settings.pop("preset", None) or self.preset
        if preset and preset not in PRESETS:
            raise unknown("preset", str(preset), PRESETS)
        sweep = self.sweep | _mapping(settings.pop("sweep", None), "sweep")
        stages = dict(self.stages)
        for stage in settings.keys() & objectives.stages():
            stages[stage] = stages.get(stage, {}) | values.typed(_mapping(settings.pop(stage), stage))
        own = self.settings | values.typed(settings)
        return dataclasses.replace(self, preset=preset, settings=own, stages=stages, sweep=sweep)

    def given(self, stage: str) -> Settings:
        """What is set for a stage that a call names."""
        return self.settings | self.stages.get(stage, {}) | self.flags

    def stage(self, stage: str) -> StageConfig:
        """Every setting of a stage that a call names, in a new run."""
        settings = preset_settings(self.preset or USUAL_PRESET, stage) | self.given(stage)
        return values.changed(values.validated(settings))

    def earlier(self, stage: str, later: StageConfig) -> StageConfig:
        """Every setting of a stage that has to be trained before another, whose shared settings it takes."""
        settings = preset_settings(self.preset or USUAL_PRESET, stage) | later.values(SHARED)
        return values.changed(values.validated(settings | self.stages.get(stage, {})))


@functools.cache
def preset(name: str) -> Config:
    """Reads one of the package's presets."""
    return Config._parsed((_PRESET_FOLDER / f"{name}.yaml").read_bytes())


def preset_settings(name: str, stage: str) -> Settings:
    """A preset's value of every setting, for one stage."""
    if stage not in objectives.stages():
        raise unknown("stage", stage, objectives.stages())
    return vars(StageConfig(stage=stage, run=f"runs/{name}")) | preset(name).given(stage)


def _mapping(content: Any, name: str) -> Settings:
    if content and not isinstance(content, Mapping):
        raise TcmError(f"{name} must hold `setting: value` lines")
    return dict(content or {})


def _as_json(value: Any) -> Any:
    """A backbone's arguments have no declared types, so what reads as a number or a truth value is one."""
    if isinstance(value, dict):
        return {name: _as_json(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    with contextlib.suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return value
