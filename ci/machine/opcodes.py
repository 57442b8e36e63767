"""The table of what sm_90's instructions do. NVIDIA publishes their names only, so tests check them by their results.

Each function takes the threads, an instruction's modifiers, and its operands with the results first.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
Effect = Callable[..., None]
Modifiers = Sequence[str]
EFFECTS: dict[str, Effect] = {}


def does(opcodes: str) -> Callable[[Effect], Effect]:
    def register(effect: Effect) -> Effect:
        EFFECTS.update(dict.fromkeys(opcodes.split(), effect))
        return effect

    return register


def chosen(modifiers: Modifiers, choices: Mapping[str, T], otherwise: T | None = None) -> T:
    choice = next((choices[each] for each in modifiers if each in choices), otherwise)
    if choice is None:
        raise NotImplementedError(f"it has none of the modifiers {', '.join(choices)}")
    return choice
