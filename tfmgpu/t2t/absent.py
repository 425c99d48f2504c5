"""The verdict on a flag or hparam that tensor2tensor has and tfmgpu does not."""

from typing import Any, NamedTuple

from tfmgpu.errors import Error


class Absent(NamedTuple):
    """A setting that we do not have.

    Attributes:
        default: tensor2tensor's default, which also gives the type.
        advice: What happens here instead, or what to do.
        bearable: The values that change nothing, or None if no value would.
    """

    default: Any
    advice: str
    bearable: tuple[Any, ...] | None

    def judge(self, kind: str, name: str, value: Any) -> str | None:
        """Refuse a value that would change the result; else return a line to show, if any."""
        if self.bearable is None:
            return f"The {kind} {name} has no effect here. {self.advice}".strip()
        if value not in self.bearable:
            advice = self.advice or f"Leave it out, or set it to {self.default!r}."
            raise Error(f"tfmgpu cannot follow the {kind} {name}={value}. {advice}")
        return None


def idle(advice: str = "", **defaults: Any) -> dict[str, Absent]:
    """Describe settings that have no meaning here."""
    return {name: Absent(default, advice, None) for name, default in defaults.items()}


def lacking(advice: str = "", **defaults: Any) -> dict[str, Absent]:
    """Describe settings that would change the result. A tuple adds values like the default."""
    alike = {name: v if isinstance(v, tuple) else (v,) for name, v in defaults.items()}
    return {name: Absent(values[0], advice, values) for name, values in alike.items()}
