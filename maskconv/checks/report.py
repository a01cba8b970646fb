"""What the audit and the twin hand back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
        quantity: What is wrong, such as "output", "input gradient" or "setting".
        where: The smallest configuration that shows it (audit), or the name of the layer (twin).
        detail: How it is wrong, in words.
        error: The size of the error relative to the right values, if it has one.
        cause: The mistake that reproduces the wrong values, if one does.
        also: Other quantities (audit) or layers (twin) with the same fault.
        when: The calls that it affects, such as "only with a mask" (audit).
    """

    quantity: str
    where: str
    detail: str
    error: float | None = None
    cause: str | None = None
    also: tuple[str, ...] = ()
    when: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.quantity}: {self.detail}", f"  at: {self.where or '(the model itself)'}"]
        if self.when is not None:
            lines.append(f"  when: {self.when}")
        if self.cause is not None:
            lines.append(f"  cause: {self.cause}")
        if self.also:
            rest = f" and {len(self.also) - 3} more" if len(self.also) > 3 else ""
            lines.append(f"  also: {', '.join(self.also[:3])}{rest}")
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Report:
    """The findings of one check, the earliest first. In a test: `assert report.ok, str(report)`."""

    title: str
    coverage: str
    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    advice: str | None = None

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok  # or `assert audit(f)` could never fail

    def __repr__(self) -> str:
        status = "OK" if self.ok else "FAILED with " + count(len(self.findings), "finding")
        lines = [f"{self.title}: {status} ({self.coverage})"]
        for number, finding in enumerate(self.findings, 1):
            lines.append(f"{number}. " + str(finding).replace("\n", "\n "))
        if self.not_checked:
            lines.append(f"Not checked: {', '.join(self.not_checked)}")
        if self.advice is not None:
            lines.append(self.advice)
        return "\n".join(lines)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
