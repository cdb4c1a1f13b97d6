import torch

import detaudit


def vary(model, inputs, change, **options):
    return detaudit.run(model, inputs, vary=change, **{"allow": "rounding", **options})


def beyond_rounding(report):
    findings = (finding for finding in report.findings if finding.cause != "rounding")
    return [(finding.cause, module) for finding in findings for module in finding.modules or [None]]


def differs_alone(model, x):
    """What plain runs say."""
    return not torch.allclose(model(x), torch.cat([model(row[None]) for row in x]), atol=1e-4)
