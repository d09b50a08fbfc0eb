"""Options that mean the same in every command."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_origin

from typer import Option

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

Command = Callable[..., None]


def with_flags(**helps: str) -> Callable[[Command], Command]:
    """Replace each argument of a command that is a dataclass by flags for its fields.

    A field gets a flag if its type is `Annotated` with one, or if `helps` describes it.
    """

    def flags_of(kind: Any) -> Iterator[Parameter]:
        for field in dataclasses.fields(kind):
            typed: Any = field.type
            if field.name in helps:
                flag = "--" + field.name.replace("_", "-")
                typed = Annotated[typed, Option(flag, help=helps[field.name])]
            if get_origin(typed) is Annotated:
                yield Parameter(
                    field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=typed
                )

    def decorate(command: Command) -> Command:
        parameters, groups = [], {}
        for given in signature(command).parameters.values():
            if dataclasses.is_dataclass(given.annotation):
                groups[given] = list(flags_of(given.annotation))
            parameters += groups.get(given, [given.replace(kind=Parameter.KEYWORD_ONLY)])

        @functools.wraps(command)
        def run(**values: Any) -> None:
            for given, flags in groups.items():
                fields = {flag.name: values.pop(flag.name) for flag in flags}
                values[given.name] = given.annotation(**fields)
            command(**values)

        vars(run)["__signature__"] = Signature(parameters)
        run.__annotations__ = {flag.name: flag.annotation for flag in parameters}
        return run

    return decorate
