# A tag such as v0.1.0 publishes the images, the chart and the wheel. docs/development.md names the settings.
name: release

on:
  push: {tags: ["v*"]}

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      number: ${{ steps.check.outputs.number }}
    steps:
      - uses: actions/checkout@v4
      - id: check
        name: The tag, the package and the chart agree
        run: scripts/version.sh "$GITHUB_REF_NAME" >>"$GITHUB_OUTPUT"

  test:
    needs: version
    uses: ./.github/workflows/test.yaml

  images:
    needs: [version, test]
    runs-on: ${{ matrix.runner || 'ubuntu-24.04' }}
    environment: release
    strategy:
      matrix:
        include:
          - {file: operator, name: nrl-operator, suffix: ""}
          - {file: trainer-cpu, name: nrl-trainer, suffix: -cpu}
          - {file: trainer-cuda, name: nrl-trainer, suffix: -cuda, runner: "${{ vars.LARGE_RUNNER }}"}
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      IMAGE: ${{ vars.REGISTRY }}/${{ matrix.name }}:${{ needs.version.outputs.number }}${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: docker build --file "images/${{ matrix.file }}.Dockerfile" --tag "$IMAGE" .
      - name: Push
        env: {NAME: "${{ secrets.REGISTRY_USER }}", PASSWORD: "${{ secrets.REGISTRY_PASSWORD }}"}
        run: |
          printenv PASSWORD | docker login "${REGISTRY%%/*}" --username "$NAME" --password-stdin
          docker push "$IMAGE"

  # Last, so that no published chart or plugin lacks its images.
  chart-and-wheel:
    needs: [version, images]
    runs-on: ubuntu-24.04
    environment: release
    permissions: {contents: write, id-token: write}
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      VERSION: ${{ needs.version.outputs.number }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: astral-sh/setup-uv@v6
      - run: scripts/package.sh "$REGISTRY" dist
      - name: Publish
        env:
          NAME: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
          GH_TOKEN: ${{ github.token }}
        run: |
          printenv PASSWORD | helm registry login "${REGISTRY%%/*}" --username "$NAME" --password-stdin
          helm push "dist/nrl-$VERSION.tgz" "oci://$REGISTRY/charts"
          uv publish --trusted-publishing always dist/*.whl
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*.whl "dist/nrl-$VERSION.tgz"
