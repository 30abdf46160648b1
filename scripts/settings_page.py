"""Rewrites the tables in docs/settings.md from the settings' own declarations."""

import sys
import typing
from pathlib import Path

from tokenmill.cli.flags import default_of, flag_of
from tokenmill.settings import EngineSettings, QualitySettings, ServerSettings
from tokenmill.settings.values import Section

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
MARK = "<!-- What follows is written by scripts/settings_page.py. -->\n"


def table(title: str, settings: type[Section], names: list[str]) -> str:
    rows = []
    for name in names:
        field = settings.model_fields[name]
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        listed = f" One of {', '.join(choices)}." if choices else ""
        rows.append(f"| `{flag_of(name)}` | {default_of(field)} | {field.description}{listed} |\n")
    return f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


def main() -> None:
    engine = list(EngineSettings.model_fields)
    server = [name for name in ServerSettings.model_fields if name not in engine]
    quality = [name for name in QualitySettings.model_fields if name not in engine]
    page = PAGE.read_text().partition(MARK)[0] + MARK + table("Engine", EngineSettings, engine)
    page += table("Server", ServerSettings, server) + table("Quality", QualitySettings, quality)
    if "--check" not in sys.argv:
        PAGE.write_text(page)
    elif page != PAGE.read_text():
        sys.exit("docs/settings.md is out of date. Run `make format`.")


if __name__ == "__main__":
    main()
