"""Messages in the words of the service's users, who know neither its folders nor the command line's flags."""

import re
from collections.abc import Mapping
from pathlib import Path

_PHRASES = {
    r", or name it as --data": "",
    r"Name one (of these files )?as --data": "Keep only one of them in the upload",
    r"To take them from (.+), name it as --data": r"\1 is not read",
    r"(, a line each,)? in a file for --labels": " as Labels",
    r"give the folder as --unlabelled": "upload the images alone",
    r"Give the model's own code as python:\S+, or export it": "Export the model",
    r" On the command line, .*": "",
    r"Add --task": "Choose the task",
    r"add --task": "choose the task",
    r"Leave --task out": "Choose that task",
    r"see --task": "choose another task",
    r"--task": "the task",
    r"Leave --runtime out": "Choose the runtime openvino",
    r"--max-drop": "the budget",
    r"--set (\w+)\.KEY=VALUE": r"the \1 options",
    r"--set ": "",
    r"--recipe-args": "recipe arguments",
    r"--labels": "Labels",
    r"--(weights|model)\b": r"\1",
}


def in_users_words(text: str, names: Mapping[Path, str]) -> str:
    """A file is called by its name, and what lies in a folder by its path in there."""
    for path, name in sorted(names.items(), key=lambda pair: -len(str(pair[0]))):
        text = text.replace(f"{path}/", "").replace(str(path), name)
    for pattern, words in _PHRASES.items():
        text = re.sub(pattern, words, text)
    return text.encode(errors="replace").decode().replace("\0", "")
