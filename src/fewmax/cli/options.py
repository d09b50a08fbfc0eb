"""Options that mean the same in every command."""

from typing import Annotated

from typer import Option

from fewmax.text.tokenizers import TOKENIZERS

Device = Annotated[str, Option(help="cpu, cuda, ...; auto takes a GPU if there is one.")]
Encoding = Annotated[str, Option(help="The encoding of the text.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Tokenizer = Annotated[str, Option(help=f"One of auto, {', '.join(TOKENIZERS)}.")]
