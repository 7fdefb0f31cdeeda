#!/usr/bin/env bash
# Installs the programs that the tests need and it does not find. It needs Debian, root for
# Debian's packages, and micromamba for grpcurl and MinIO, which Debian lacks.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:$PWD/.tools/bin

has() { command -v "$1" >/dev/null; }

packages=()
has g++ || packages+=(g++)
has curl || packages+=(curl)
has chromium || packages+=(chromium)
{ has prometheus && has promtool; } || packages+=(prometheus)
has docker-compose || packages+=(docker-compose)
has nginx || packages+=(nginx-light)
has node || packages+=(nodejs)
[[ -x /bin/kill ]] || packages+=(procps)
has systemd-analyze || packages+=(systemd)
has npm || packages+=(npm)

if ((${#packages[@]})); then
    if ((EUID != 0)); then
        echo "Run this as root, or first install: ${packages[*]}" >&2
        exit 1
    fi
    apt-get update -qq
    # Their recommendations include a Docker engine and exporters, which no test uses.
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${packages[@]}"
fi

if ! { has grpcurl && has minio; }; then
    if ! has micromamba; then
        echo "Put grpcurl and minio on PATH, or micromamba, with which this installs them." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$PWD/.tools" --override-channels \
        --channel conda-forge grpcurl=1.9.3 minio-server=2025.01.20.14.49.07
fi

cd tests/system/node
# A lock file would record the addresses of whichever registry mirror was used.
npm ls >/dev/null 2>&1 || npm install --no-package-lock --ignore-scripts --no-audit --no-fund
