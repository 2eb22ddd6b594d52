"""Prints docs/settings.md from the settings' own declarations: python scripts/settings_page.py > docs/settings.md"""

import json

from aatmatch_fast import methods
from aatmatch_fast.config.section import Section
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.methods.base import RampedSettings

INTRODUCTION = """# Settings

Give any of these as `--set section.key=value`, or in a config file. A [recipe](training.md#where-settings-come-from)
may change a default, and a key with none is unset. A method's own keys go under `method.`.
`scripts/settings_page.py` writes this page."""


def rows(section: type[Section]) -> dict[str, str]:
    found = {}
    for name, field in section.model_fields.items():
        choices = section.model_json_schema()["properties"][name].get("enum")
        text = " ".join((field.description or "").split())
        if choices and not all(f"`{choice}`" in text for choice in choices):
            text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        default = "" if field.default is None else f" = {json.dumps(field.default)}"
        found[name] = f"- `{name}{default}`: {text}"
    return found


def page() -> str:
    parts, shared = [INTRODUCTION], rows(RampedSettings)
    for name, field in Settings.model_fields.items():
        parts.append("\n".join([f"## `[{name}]`\n", *rows(field.annotation).values()]))
    parts.append("\n".join(["## Methods with a ramp\n", *(row for name, row in shared.items() if name != "name")]))
    for name, kind in methods.METHODS.items():
        if own := [row for row in rows(kind.Settings).values() if row not in shared.values()]:
            ramp = ", with a ramp" * issubclass(kind.Settings, RampedSettings)
            parts.append("\n".join([f"## `{name}`{ramp}\n", *own]))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
