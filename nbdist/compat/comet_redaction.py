"""Filters what any experiment of comet_ml sends, since the SDK masks only its own API key.

By itself the SDK collects the git remote and patch, source code, the notebook, output, the command
line, COMET_LOG_OTHER_* variables and conda's package URLs. It has no hook for filtering them.
"""

import functools
import io
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nbdist.system.import_hook import call_after_import

_TEXT_ATTRIBUTES = (
    *("html", "htmlOverride", "git_metadata", "installed_packages", "command"),
    "metadata",
)
_TEXT_UPLOAD_TYPES = (
    "source_code",
    "notebook",
    "text-sample",
    "conda-environment-definition",
    "conda-specification",
    "conda-info",
)


class Redactor(NamedTuple):
    """The functions that hide secrets."""

    redact_text: Callable[[str], str]
    redact_named_value: Callable[[str, Any], Any]

    def redact_content(self, content: Any, upload_type: str = "") -> Any:
        """Takes text or bytes, and returns the same type."""
        if isinstance(content, bytes):
            text = self.redact_content(content.decode(errors="surrogateescape"), upload_type)
            return text.encode(errors="surrogateescape")
        if upload_type == "notebook":  # its quotes are escaped, so no pattern would match
            with suppress(json.JSONDecodeError):
                notebook = json.loads(content, object_hook=self._redact_cell_source)
                notebook = self.redact_named_value("", notebook)
                return content if notebook == json.loads(content) else json.dumps(notebook)
        return self.redact_text(content)

    def _redact_cell_source(self, cell: dict[str, Any]) -> dict[str, Any]:
        """A secret may span several of the lines in which a cell is stored."""
        if "cell_type" in cell:
            source = "".join(cell.get("source", ""))
            if (redacted_source := self.redact_text(source)) != source:
                cell["source"] = redacted_source
        return cell

    def redact_message(self, message: Any) -> None:
        fields = vars(message)
        if message.type == "parameter_msg":
            param = message.param or message.params
            param["paramValue"] = self.redact_named_value(param["paramName"], param["paramValue"])
        elif message.type in ("log_other", "system_info"):
            entry = fields.get("system_info", fields)
            entry["value"] = self.redact_named_value(entry["key"], entry["value"])
        elif fields.get("upload_type") in _TEXT_UPLOAD_TYPES:
            self._redact_upload(message)
        for name in fields.keys() & _TEXT_ATTRIBUTES:
            fields[name] = self.redact_named_value(name, fields[name])

    def _redact_upload(self, message: Any) -> None:
        if hasattr(message, "file_like"):
            source = message.file_like
            content = source.read() if hasattr(source, "read") else source
            content = self.redact_content(content, message.upload_type)
            message.file_like = (io.BytesIO if isinstance(content, bytes) else io.StringIO)(content)
        elif getattr(message, "clean", False):  # the SDK's temporary copy, not the user's file
            path = Path(message.file_path)
            path.write_bytes(self.redact_content(path.read_bytes(), message.upload_type))


def redact_outgoing_data(create_redactor: Callable[[], Redactor]) -> None:
    """Applies the redactor to all experiments of this process, once the SDK is imported."""

    def patch_sdk(_: object) -> None:
        from comet_ml import console, experiment, summary

        redactor = create_redactor()

        def redact_message(self: Any, message: Any) -> tuple[Any, ...]:
            redactor.redact_message(message)
            return self, message

        def redact_summary_entry(self: Any, section: str, name: str, value: Any) -> tuple[Any, ...]:
            is_metric = section == "metrics"
            return (
                self,
                section,
                name,
                value if is_metric else redactor.redact_named_value(name, value),
            )

        def redact_first_argument(content: Any, *others: Any) -> tuple[Any, ...]:
            return redactor.redact_content(content), *others

        _convert_arguments(experiment.CometExperiment, "_enqueue_message", redact_message)
        _convert_arguments(summary.Summary, "set", redact_summary_entry)  # sent as a notification
        _convert_arguments(experiment, "compress_git_patch", redact_first_argument)
        _convert_arguments(console, "mask_text", redact_first_argument)

    call_after_import("comet_ml", patch_sdk)


def _convert_arguments(owner: object, name: str, convert: Callable[..., tuple[Any, ...]]) -> None:
    """Makes the function `name` of `owner` pass its positional arguments through `convert`."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        return function(*convert(*args), **kwargs)

    setattr(owner, name, call_function)
