# Runs nox sessions side by side. The matrix is whatever nox lists for the given names.
name: Sessions

on:
  workflow_call:
    inputs:
      names:
        type: string
        required: true

permissions: {}

jobs:
  list:
    name: List
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - name: Ask nox
        id: list
        shell: bash
        env:
          NOXSESSION: ${{ inputs.names }}
        run: |
          sessions=$(tools/uv run --only-dev nox --list --json | jq --compact-output 'map({session, python})')
          echo "sessions=$sessions" >> "$GITHUB_OUTPUT"

  run:
    name: ${{ matrix.session }}
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.list.outputs.sessions) }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
          fetch-depth: 0 # The session `api` compares with tags.
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: ${{ matrix.python || '3.11' }}
      - name: Run the session
        env:
          SESSION: ${{ matrix.session }}
        run: tools/uv run --locked nox --session "$SESSION"
