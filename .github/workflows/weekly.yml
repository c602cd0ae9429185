name: Weekly

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: weekly

jobs:
  nox:
    name: nox
    permissions:
      contents: read
    uses: ./.github/workflows/sessions.yml # zizmor: ignore[self-repository] actionlint does not know the newer form.
    with:
      names: newest,slow,live,soak
