"""The `tcm` command. Each subcommand's module is imported only when it is asked for."""

import importlib
import sys

from tcm_ray.errors import StoppedError, TcmError, describe
from tcm_ray.io import console

COMMANDS = {
    "prepare": ("prepare", "Turn images into shards"),
    "train": ("train", "Train every stage that the run still lacks"),
    "pretrain": ("train", "Train the diffusion model that stage 1 starts from"),
    "stage1": ("train", "Train a consistency model"),
    "stage2": ("train", "Train the truncated model, after any missing stage of a small preset"),
    "sweep": ("sweep", "Search t′, ρ and w_b, stopping poor trials early"),
    "study": ("study", "Test the paper's claims on a preset and data"),
    "sample": ("sample", "Draw images"),
    "evaluate": ("evaluate", "Score a generator, or a set of images"),
    "import": ("importing", "Read a diffusers model, or an EDM, EDM2, ECT or TCM checkpoint"),
    "export": ("export", "Write a generator as a program that runs without this package"),
    "serve": ("serve", "Serve a generator over HTTP"),
    "benchmark": ("benchmark", "Time this package beside plain baselines"),
}
_USAGE = "usage: tcm COMMAND [--help]\n\nTruncated Consistency Models: one-step image generators.\n\n" + "\n".join(
    f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items()
)


def _module_of(command: str) -> str:
    if command in COMMANDS:
        return COMMANDS[command][0]
    from tcm_ray.method import objectives

    if command not in objectives.stages():
        raise TcmError(f"unknown command {command!r}; there are {', '.join(COMMANDS)}")
    return "train"


def main(arguments: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print(_USAGE)
        return 0
    if command == "--version":
        from importlib.metadata import version

        print(version("tcm-ray"))
        return 0
    with console.shown():
        try:
            importlib.import_module(f"tcm_ray.cli.{_module_of(command)}").main(command, rest)
        except StoppedError as error:
            console.say(str(error))
            return 130
        except KeyboardInterrupt:
            console.say("interrupted")
            return 130
        except (TcmError, OSError) as error:
            reason = str(error) if isinstance(error, TcmError) else describe(error)
            console.say("error: " + reason.replace("\n", "\\n"))
            return 1
    return 0
