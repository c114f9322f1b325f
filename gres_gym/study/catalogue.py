"""What `gres-gym list` shows of an algorithm."""

from typing import Any

from gres_gym.formatting import spelled
from gres_gym.training import registry
from gres_gym.training.presets import find_preset, preset_tasks


def describe(name: str) -> dict[str, Any]:
    method = registry.find(name)
    settings = {
        key: {
            "default": "unset" if field.default is None else spelled(field.default),
            "help": " ".join((field.description or "").split()),
        }
        for key, field in method.Settings.model_fields.items()
    }
    presets = {
        env: {key: spelled(value) for key, value in {"steps": preset.steps, **preset.settings}.items()}
        for env in preset_tasks(name)
        if (preset := find_preset(name, env))
    }
    return {
        "name": name,
        "summary": method.summary,
        "steps": method.default_steps,
        "settings": settings,
        "presets": presets,
    }
