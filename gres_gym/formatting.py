"""How numbers and settings are spelled for people."""

import json
import re
from typing import Any

from gres_gym.imports import name_of


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def count(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.0f}"


def spelled(value: Any) -> str:
    """A setting's value as `--set` takes it."""
    if callable(value):
        return name_of(value)
    if isinstance(value, list | tuple):
        return "x".join(map(str, value)) or "none"
    return str(value).lower() if isinstance(value, bool) else str(value)


def json_text(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no word for infinity: a number too large for a float reads back as one."""
    text, words = json.dumps(value, indent=indent, default=str), {"Infinity": "1e999", "NaN": "null"}
    return re.sub(r'"(?:[^"\\]|\\.)*"|Infinity|NaN', lambda found: words.get(found[0], found[0]), text)


def settings_text(settings: dict[str, Any]) -> str:
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) and len(str(value)) > 7 else f"{key}={value}"
        for key, value in settings.items()
    )
