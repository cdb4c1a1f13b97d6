name: detaudit
description: Finds where and why two seeded PyTorch runs disagree, and fails the job if they do.
branding:
  icon: repeat
  color: blue

inputs:
  command:
    description: What follows `detaudit`, as in `run --config audit.yaml` or `script train.py --lr 3e-4`. No shell reads it.
    required: true
  working-directory:
    description: The folder to run in.
    default: "."
  reports:
    description: The folder for detaudit-report.html, .json and .sarif, relative to the working directory. Each use in a job needs its own, and so does the `category` of its upload.
    default: detaudit-reports
  python:
    description: The interpreter that has your torch.
    default: python
  install:
    description: Whether to install detaudit beside that torch, with pip. The torch stays as it is.
    default: "true"

outputs:
  verdict:
    description: identical, tolerated, diverged, at_risk or inconclusive. Empty after bad usage.
    value: ${{ steps.audit.outputs.verdict }}
  html:
    description: The path of the HTML report, if there is one.
    value: ${{ steps.audit.outputs.html }}
  json:
    description: The path of the JSON report, if there is one.
    value: ${{ steps.audit.outputs.json }}
  sarif:
    description: The path of the SARIF file. Empty if any audit gave no answer or ended early, since an upload would close alerts.
    value: ${{ steps.audit.outputs.sarif }}

runs:
  using: composite
  steps:
    - name: Install detaudit
      if: inputs.install == 'true'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_PYTHON: ${{ inputs.python }}
      run: exec "$INPUT_PYTHON" "$GITHUB_ACTION_PATH/tools/action.py" install
    - name: Audit
      id: audit
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_REPORTS: ${{ inputs.reports }}
      run: exec "$INPUT_PYTHON" "$GITHUB_ACTION_PATH/tools/action.py" audit
