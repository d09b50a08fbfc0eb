"""Options that mean the same in every command."""

import dataclasses
import functools
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Option

from fewmax.text.tokenizers import TOKENIZERS

Device = Annotated[str, Option(help="cpu, cuda, ...; auto takes a GPU if there is one.")]
Encoding = Annotated[str, Option(help="The encoding of the text.")]
Field = Annotated[
    str | None,
    Option(
        metavar="NAME", help="Read JSON Lines or a JSON array, and take the text from this field."
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is at --out.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")]
UserDict = Annotated[
    str | None,
    Option(metavar="FILE", help="Words for the jieba tokenizer: `word [frequency] [tag]` lines."),
]

MAX_VOCAB_HELP = "Keep at most this many words, the most frequent."
TOKENIZER_HELP = f"One of auto, {', '.join(TOKENIZERS)}."

Command = Callable[..., None]


def settings_as_flags(kind: Any, **helps: str) -> Callable[[Command], Command]:
    """Replace a command's argument `settings` by a flag for each field of `kind` in `helps`."""
    flags = []
    for field in dataclasses.fields(kind):
        if field.name in helps:
            option = Option("--" + field.name.replace("_", "-"), help=helps[field.name])
            typed = {"default": field.default, "annotation": Annotated[field.type, option]}
            flags.append(Parameter(field.name, Parameter.KEYWORD_ONLY, **typed))

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            command(settings=kind(**{name: values.pop(name) for name in helps}), **values)

        parameters = list(signature(command).parameters.values())
        place = [parameter.name for parameter in parameters].index("settings")
        parameters[place : place + 1] = flags
        vars(run)["__signature__"] = Signature(parameters)
        run.__annotations__ = {flag.name: flag.annotation for flag in parameters}
        return run

    return decorate
