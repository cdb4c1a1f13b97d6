"""Marks a finding as allowed, module by module."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from detaudit.report.model import Finding
from detaudit.report.phrases import module_label


def modules_of(finding: Finding) -> list[str | None]:
    """Return every module in which the finding's origin occurred. None stands for code outside any module."""
    return list(dict.fromkeys([finding.module, *finding.modules]))


def accept(finding: Finding, reasons: Mapping[str | None, str]) -> list[Finding]:
    """Mark a finding as allowed in the modules that `reasons` has. If it has only some, the finding is split in two."""
    if finding.allowed or not reasons:
        return [finding]
    modules = modules_of(finding)
    accepted = [module for module in modules if module in reasons]
    others = [module for module in modules if module not in reasons]
    reason = "; ".join(dict.fromkeys(reasons[module] for module in accepted))
    if not others:
        return [replace(finding, allowed=True, allowed_reason=reason)]
    return [replace(_narrow(finding, accepted), allowed=True, allowed_reason=reason), _narrow(finding, others)]


def _narrow(finding: Finding, modules: Sequence[str | None]) -> Finding:
    """Return the finding restricted to some of its modules."""
    narrowed = replace(finding, modules=tuple(module for module in modules if module is not None))
    if modules[0] == finding.module:
        return narrowed
    note = f"the details given here are from {module_label(finding.module)}, which has the same origin"
    return replace(narrowed, module=modules[0], module_type=None, notes=(*finding.notes, note))
