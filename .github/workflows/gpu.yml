name: GPU

# Never add a pull request trigger: a fork's code must not reach the GPU runner.
on:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

concurrency: gpu

jobs:
  paper:
    if: vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make install
      - uses: actions/cache/restore@v6
        with:
          path: isotropy-results
          key: units-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: units-
      - run: .venv/bin/python .ci/model_access.py
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - run: make gpu-check PYTHON=.venv/bin/python
        env:
          HF_HUB_OFFLINE: "0"
      # This step times out before the job does, which leaves time to save the cache.
      - run: .venv/bin/isotropy-icl build --profile paper --device cuda --keep-going
        timeout-minutes: 310
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          ISOTROPY_ICL_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
      - uses: actions/cache/save@v6
        if: always()
        with:
          path: isotropy-results
          key: units-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: site-and-results
          overwrite: true
          include-hidden-files: true # a failed unit's traceback is in .work
          path: |
            _build/html
            _build/isotropy-icl-work/executed
            _build/gpu-check/report.md
            _build/gpu-check/*.log
            _build/gpu-check/book/isotropy-icl-work/executed
            isotropy-results
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html
      - uses: actions/upload-artifact@v7
        with:
          name: notebooks
          path: _build/html/downloads/*.ipynb

  deploy:
    needs: paper
    if: github.ref == 'refs/heads/main'
    concurrency: pages
    permissions:
      contents: write
      pages: write
      id-token: write
    uses: ./.github/workflows/deploy.yml
