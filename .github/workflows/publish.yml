name: Publish

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions: {}

concurrency: publish

jobs:
  build:
    # Where there is a GPU runner, a push must not replace its site with a smaller one.
    if: vars.GPU_RUNNER == '' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
      - run: make book
        env:
          ISOTROPY_ICL_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html
      - uses: actions/upload-artifact@v7
        with:
          name: notebooks
          path: _build/html/downloads/*.ipynb

  deploy:
    needs: build
    concurrency: pages
    permissions:
      contents: write
      pages: write
      id-token: write
    uses: ./.github/workflows/deploy.yml
