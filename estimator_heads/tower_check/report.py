"""What `check_towers` found."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Difference:
    """Something that towers did not do as one device did.

    Attributes:
        mode: One of `ModeKeys`.
        what: The variables, metrics or predictions that differ, or the error that towers raised.
        cause: The likely cause, with its remedy.
        expected: Whether it comes from dropout or batch norm, and so is no fault.
    """

    mode: str
    what: str
    cause: str
    expected: bool = False


@dataclasses.dataclass(frozen=True)
class Report:
    """The differences between towers and one device. Print it to read them."""

    differences: tuple[Difference, ...]

    @property
    def ok(self) -> bool:
        """Whether every difference is an expected one."""
        return all(difference.expected for difference in self.differences)

    def __str__(self) -> str:
        lines = ["No fault was found." if self.ok else "Towers differ from one device."]
        for each in self.differences:
            kind = "expected" if each.expected else "FAULT"
            lines.append(f"  {each.mode}, {kind}: {each.what}\n    {each.cause}")
        return "\n".join(lines)
