name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions: {}

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  nox:
    name: nox
    permissions:
      contents: read
    uses: ./.github/workflows/sessions.yml # zizmor: ignore[self-repository] actionlint does not know the newer form.
    with:
      names: lint,tests,workspace,exhaustive,exhaustive_workspace,browser,cluster,soak,lowest,docs,workflows,api,install,install_core
