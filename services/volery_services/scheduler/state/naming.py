"""Names a job that was given no name, and shortens its command for display."""

import os
import re

from volery.messages.image_names import ImageName
from volery.messages.stored_job import JobFields

_INTERPRETER = re.compile(r"python[\d.]*|(ba|z|da)?sh|Rscript|julia|node|perl|ruby|torchrun|uv")
_SCRIPT = re.compile(r"[^-\s][^\s=]*\.(py|sh|bash|[rR]|jl|m?js|pl|rb)")
_NAME_CHARACTERS = 64
_WORDS_SHOWN, _WORD_CHARACTERS = 40, 200


def name_of(spec: JobFields) -> str:
    """Return the job's own name, or that of its program, its image, or the script that it runs."""
    if spec.name or spec.script:
        return spec.name or "script"
    if spec.image and not (spec.command and spec.command[0][:1] not in ("", "-")):
        return os.path.basename(ImageName.parse(spec.image).path)[:_NAME_CHARACTERS] or "image"
    name = os.path.basename(spec.command[0])
    words = spec.command[1:_WORDS_SHOWN] if _INTERPRETER.fullmatch(name) else ()
    for before, word in zip(("", *words), words, strict=False):
        if word in ("-c", "-e"):  # What follows is code, and then its arguments.
            break
        if before == "-m" or _SCRIPT.fullmatch(word):
            return os.path.basename(word)[:_NAME_CHARACTERS] or name
    return name[:_NAME_CHARACTERS]


def command_of(spec: JobFields) -> list[str]:
    shown = spec.command[:_WORDS_SHOWN]
    words = [word[:_WORD_CHARACTERS] + "…" * (len(word) > _WORD_CHARACTERS) for word in shown]
    return ["(script)"] * bool(spec.script) + words + ["…"] * (len(spec.command) > _WORDS_SHOWN)
