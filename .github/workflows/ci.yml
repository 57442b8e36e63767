# Every job is one `ci/leg NAME`. docs/architecture.md describes the legs, and the opt-in for hardware.
name: ci

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  no-hardware:
    name: ${{ matrix.leg }}
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        leg:
          - lint
          - cpu
          - sanitizers
          - cuda-compile
          - rocm-compile
          - cost
          - cuda-emulated
          - rocm-emulated
          - npu-mock
          - triton
          - aarch64
          - example
          - torch-oldest
          - torch-newest
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch-npu refuses a CUDA build of torch
      PYTORCH_ROCM_ARCH: gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ci/leg ${{ matrix.leg }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.leg }}
          path: build/${{ matrix.leg }}/*.*
          if-no-files-found: ignore

  on-request:
    name: ${{ matrix.leg }}
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        leg: [cpu-full, package, clients, visit-emulated]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ci/leg ${{ matrix.leg }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.leg }}
          path: build/${{ matrix.leg }}/*.*
          if-no-files-found: ignore

  hardware:
    name: ${{ matrix.leg }}
    # A fork's code never runs on our machines.
    if: >-
      vars.HARDWARE_LEGS != '' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, "${{ matrix.leg }}"]
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        leg: ${{ fromJSON(vars.HARDWARE_LEGS || '[]') }} # any of cuda, rocm and npu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ci/leg "$LEG"
        env:
          LEG: ${{ matrix.leg }}
          VISIT_SECONDS: 1500
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.leg }}
          path: build/${{ matrix.leg }}
