"""Print docs/commands.md, generated from each command's --help. `make reference` runs this."""

import click

from charrnn.cli import charrnn

INTRODUCTION = """\
# Command reference

Generated from `--help` by `make reference`.
"""


def build_reference() -> str:
    """Return the command reference as Markdown."""
    root_context = click.Context(
        charrnn, info_name="charrnn", terminal_width=100, **charrnn.context_settings
    )
    sections = [INTRODUCTION]
    first_commands: dict[str, str] = {}  # by the text of a group of options
    for name, command in charrnn.commands.items():
        paragraphs = command.get_help(click.Context(command, root_context, name)).split("\n\n")
        for index, paragraph in enumerate(paragraphs):
            heading, _, options = paragraph.partition(":\n  -")
            if options and first_commands.setdefault(paragraph, name) != name:
                paragraphs[index] = f"{heading}: as for {first_commands[paragraph]}."
        help_text = "\n\n".join(paragraphs)
        sections.append(f"## charrnn {name}\n\n```text\n{help_text}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(build_reference(), end="")
