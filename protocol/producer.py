"""What a timeline's producer can do, as it declares when it greets.

`docs/protocol.md` has a producer's rules.

Arm NN and the first release of our library declare nothing. They are recognised by name here, and
nowhere else.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from protocol.extension import LIBRARY_INFO, RuntimeInfo
from protocol.packets import Metadata

# Each ability is one word of `Metadata.hardware`, as in `can=marks`.
ABILITY_PREFIX = "can="


class Ability(StrEnum):
    EXTENSION = "extension"  # it understands family 32, and so is sent `Hello`
    GOODBYE = "goodbye"  # without its `Goodbye` or `Flushed`, data may be missing
    MONOTONIC = "monotonic"  # its timestamps are on `CLOCK_MONOTONIC`
    MARKS = "marks"  # each packet that declares something starts with `vocabulary.DECLARATIONS`


_KNOWN_ABILITIES = {ability.value: ability for ability in Ability}
_OF_FIRST_LIBRARY = frozenset({Ability.EXTENSION, Ability.GOODBYE, Ability.MONOTONIC})


@dataclass(frozen=True, slots=True)
class Producer:
    is_armnn: bool = False
    abilities: frozenset[Ability] = frozenset()

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> "Producer":
        """For the host that a runtime greets."""
        words = [word for word in metadata.hardware.split() if word.startswith(ABILITY_PREFIX)]
        abilities = _known(word.removeprefix(ABILITY_PREFIX) for word in words)
        if not abilities and metadata.info == LIBRARY_INFO:
            abilities = _OF_FIRST_LIBRARY
        return cls(metadata.info == "ArmNN", abilities)

    @classmethod
    def from_info(cls, info: RuntimeInfo) -> "Producer":
        """For the daemon's clients."""
        return cls(info.software.startswith("Armnn"), _known(info.abilities))

    def can(self, ability: Ability) -> bool:
        return ability in self.abilities

    @property
    def ability_names(self) -> tuple[str, ...]:
        """For `RuntimeInfo.abilities`."""
        return tuple(sorted(ability.value for ability in self.abilities))


def _known(names: Iterable[str]) -> frozenset[Ability]:
    """A later producer may declare abilities that we do not know."""
    return frozenset(_KNOWN_ABILITIES[name] for name in names if name in _KNOWN_ABILITIES)
