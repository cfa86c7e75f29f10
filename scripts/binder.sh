#!/usr/bin/env bash
# Replays Binder's build without Docker, and runs every tutorial within Binder's limits.
# It needs micromamba, and root or user namespaces. TORCH_CPU_INDEX is passed on to postBuild.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$PWD/build/binder
rm -rf "$build"
mkdir -p "$build/repo"
git ls-files -coz --exclude-standard | xargs -0 cp --parents -t "$build/repo"
cd "$build/repo"

"${PYTHON:-python3}" -m venv "$build/checker"
"$build/checker/bin/pip" install --quiet jupyter-repo2docker
"$build/checker/bin/repo2docker" --no-build --user-id 1000 --user-name student . >"$build/Dockerfile"
grep -q binder/postBuild "$build/Dockerfile"

# What the Dockerfile sets for postBuild.
MAMBA_EXE=$(command -v micromamba)
export MAMBA_EXE CONDA_DIR=$build/conda NB_PYTHON_PREFIX=$build/conda/envs/notebook
for name in MAMBA_EXE CONDA_DIR NB_PYTHON_PREFIX; do grep -q "^ENV $name" "$build/Dockerfile"; done

micromamba create --quiet --yes --prefix "$NB_PYTHON_PREFIX" --file binder/environment.yml
in_server_environment=(micromamba run --prefix "$NB_PYTHON_PREFIX")
"${in_server_environment[@]}" bash binder/postBuild >"$build/postBuild.log"

unshare --map-root-user --mount sh -c 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"' - \
  "${in_server_environment[@]}" python scripts/within_limits.py notebooks/*.ipynb
