"""The dashboard's controls. Code and the browser both change them by assigning their `value`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import traitlets

from ...formatting import abbreviate_text


class Control(traitlets.HasTraits):
    """A `value` that can be observed. `parse_value` normalizes it, or raises `TraitError`."""

    value = traitlets.Any()

    def __init__(self, value: Any, parse_value: Callable[[Any], Any]) -> None:
        super().__init__()
        self._parse_value = parse_value
        self.value = value

    def __repr__(self) -> str:
        return f"<Control with value={self.value!r}>"

    @traitlets.validate("value")
    def _validate_value(self, proposal: Any) -> Any:
        return self._parse_value(proposal["value"])


class MultipleChoice(Control):
    """Its `value` is a tuple of some of its `options`, which are pairs of a label and a value."""

    def __init__(self, name: str, get_key: Callable[[Any], object] = lambda value: value) -> None:
        self.options: tuple[tuple[str, Any], ...] = ()
        self._name, self._get_key = name, get_key
        super().__init__((), self._select_options)

    def get_choices(self) -> list[Any]:
        return [value for _, value in self.options]

    def set_options(self, labels_by_value: Mapping[Any, str]) -> None:
        """Keeps the selection. If all options were selected, the new ones are selected too."""
        options = tuple((label, value) for value, label in labels_by_value.items())
        if options != self.options:
            was_all_selected = len(self.value) == len(self.options)
            kept = [value for value in labels_by_value if was_all_selected or value in self.value]
            self.options = options
            self.value = kept or list(labels_by_value)

    def _select_options(self, values: Any) -> tuple[Any, ...]:
        is_single = isinstance(values, str) or not isinstance(values, Iterable)
        choices = {self._get_key(value): value for value in self.get_choices()}
        keys = list(map(self._get_key, [values] if is_single else values))
        if unknown_keys := [key for key in keys if key not in choices]:
            raise create_choice_error(self._name, unknown_keys[0], choices)
        return tuple(choices[key] for key in dict.fromkeys(keys))


def create_single_choice(name: str, choices: list[Any]) -> Control:
    """Returns a control whose value is one of `choices`, at first the first, in any case."""
    choices_by_text = {str(choice).lower(): choice for choice in choices}

    def parse_value(value: Any) -> Any:
        if value in choices:
            return choices[choices.index(value)]
        if (text := str(value).strip().lower()) not in choices_by_text:
            raise create_choice_error(name, value, choices)
        return choices_by_text[text]

    return Control(choices[0], parse_value)


def create_choice_error(name: str, value: object, choices: Iterable[object]) -> Exception:
    choices_text = abbreviate_text(repr(list(choices)), 300)
    return traitlets.TraitError(f"{name}.value must be chosen from {choices_text}, got {value!r}")
