# A tag such as v0.1.0 publishes wheels and an sdist as a release, and images for both architectures.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - name: Check that the tag is the package's version
        run: ls "dist/lodserve-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-source
          path: dist

  wheels:
    needs: sdist
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - run: pipx run 'cibuildwheel==3.*' --output-dir dist
        env:
          CIBW_BUILD: cp31[1-4]-manylinux_*
          CIBW_TEST_GROUPS: test
          CIBW_TEST_COMMAND: pytest {project}/tests/kernels {project}/tests/server/test_round_trip.py
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: dist

  images:
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      # One builder for all targets, so that each architecture is compiled once.
      - name: Build and push
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          publish() {
            tags=(--tag "$image:$version$2")
            # A pre-release leaves the moving tag where it is.
            if [[ $version =~ ^[0-9.]+$ ]]; then tags+=(--tag "$image:$3"); fi
            docker buildx build --push --platform linux/arm64,linux/amd64 --target "$1" "${tags[@]}" \
              --build-arg "VERSION=$version" \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
              --label "org.opencontainers.image.revision=$GITHUB_SHA" .
          }
          publish default "" latest
          publish slim -slim slim
          publish full -full full

  release:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: |
          flags=(--repo "$GITHUB_REPOSITORY" --generate-notes)
          [[ $GITHUB_REF_NAME =~ ^v[0-9.]+$ ]] || flags+=(--prerelease)
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" dist/*
        env:
          GH_TOKEN: ${{ github.token }}
