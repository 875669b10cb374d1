"""Gives a tokenizer the chat template that `spec.model.chatTemplate` names."""

import copy
import hashlib
from pathlib import Path
from typing import Any

from nrl_api import text
from nrl_api.errors import UserError, one_line
from nrl_api.spec.training import Model
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat.probes import USER_MESSAGE

_FIELD = "spec.model.chatTemplate"


def with_custom_template(tokenizer: Any, model: Model, code_snapshot: CodeSnapshot) -> Any:
    """Returns a copy of the tokenizer with the manifest's template, or the tokenizer itself if that names none."""
    if not model.chat_template:
        return tokenizer
    tokenizer = copy.copy(tokenizer)  # A vision-language model's tokenizer is shared.
    tokenizer.chat_template = None
    if path := model.chat_template_file:
        tokenizer.chat_template = _read_template(path, code_snapshot)
        _require_valid_jinja(tokenizer, path)
    return tokenizer


def fingerprint(tokenizer: Any, model: Model) -> str | None:
    """Returns the digest of a template from a file. The model's own template is covered by the model's fingerprint."""
    if tokenizer is None or not model.chat_template_file:
        return None
    return hashlib.sha256(tokenizer.chat_template.encode()).hexdigest()


def _read_template(path: str, code_snapshot: CodeSnapshot) -> str:
    file = code_snapshot.copies.get(path, Path(path))
    try:
        template = text.decode(file.read_bytes(), path)
    except OSError as error:
        raise UserError(
            one_line(f"{_FIELD}: cannot read {path}: {error.strerror}; name a Jinja file, or none")
        ) from None
    if "messages" not in template or path.lower().endswith(".json"):
        raise UserError(f"{_FIELD}: {path} is no chat template; name a file of Jinja alone, which reads `messages`")
    return template


def _require_valid_jinja(tokenizer: Any, path: str) -> None:
    from jinja2 import TemplateError, TemplateSyntaxError

    try:
        tokenizer.apply_chat_template([USER_MESSAGE], tokenize=False)
    except TemplateSyntaxError as error:
        raise UserError(one_line(f"{_FIELD}: {path}:{error.lineno}: not valid Jinja: {error.message}")) from None
    except (TemplateError, TypeError):
        pass  # It may need a system message or an argument, which the rows or the run give it.
