"""The `charrnn completion` command."""

import click
from click.shell_completion import get_completion_class

from charrnn.cli.console import StdoutWriter


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the shell completion script for commands and flags.

    \b
    Examples:
      eval "$(charrnn completion bash)"     # in ~/.bashrc
      eval "$(charrnn completion zsh)"      # in ~/.zshrc
      charrnn completion fish | source      # in ~/.config/fish/config.fish
    """
    completion_class = get_completion_class(shell)
    assert completion_class is not None
    root_command = context.find_root().command
    script = completion_class(root_command, {}, "charrnn", "_CHARRNN_COMPLETE").source()
    StdoutWriter().write(script + "\n")
