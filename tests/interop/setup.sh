# Installs what the interop suite and the benchmark need, under target/interop. Source it from the repository's root.
# Sets $python, and exports INTEROP_TOOLS for the harness.

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
INTEROP_TOOLS=$(realpath -m "${INTEROP_TOOLS:-$target/interop}") # npm refuses a prefix that is a link.
export INTEROP_TOOLS
python=$INTEROP_TOOLS/venv/bin/python

step() {
    echo "==> [${SECONDS}s] $*"
    "$@"
}

# need PACKAGE COMMAND...: installs the Debian package unless the command already works.
need() {
    local package=$1 sudo=
    shift
    "$@" >/dev/null 2>&1 && return
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -qq -y --no-install-recommends "$package"
}

# once STEP FILE...: runs the function STEP unless it has succeeded with the same files. Overlapping runs take turns.
once() {
    local step=$1 stamp=$INTEROP_TOOLS/$1.done wanted
    shift
    wanted=$(cat "$@" | sha256sum)
    mkdir -p "$INTEROP_TOOLS"
    (
        flock 9
        [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && exit
        "$step" "$@"
        echo "$wanted" >"$stamp"
    ) 9>"$INTEROP_TOOLS/lock"
}

install_python() {
    python3 -m venv "$INTEROP_TOOLS/venv"
    "$python" -m pip install --quiet "${@/#/--requirement=}"
}

# The example devices are only in the source distribution.
install_devices() {
    "$python" -m pip download --quiet --no-deps --no-binary bmahs-mcp-gateway --dest "$INTEROP_TOOLS" --requirement "$1"
    mkdir -p "$INTEROP_TOOLS/sdist"
    tar -xf "$INTEROP_TOOLS/bmahs_mcp_gateway-1.4.0.tar.gz" -C "$INTEROP_TOOLS/sdist" --strip-components 1 --no-same-owner
}

install_blea() {
    python3 -m venv "$INTEROP_TOOLS/blea"
    "$INTEROP_TOOLS/blea/bin/python" -m pip install --quiet --no-deps --requirement "$1"
}

install_node() {
    cp "$@" "$INTEROP_TOOLS"
    npm ci --prefix "$INTEROP_TOOLS" --ignore-scripts --no-audit --no-fund --loglevel error
}

need_node_modules() {
    need npm npm --version
    once install_node tests/interop/package.json tests/interop/package-lock.json
}

# from_conda FOLDER PACKAGE...: installs conda-forge's packages there, unless that has been done.
from_conda() {
    local prefix=$1
    shift
    [ "$(cat "$prefix/packages" 2>/dev/null)" = "$*" ] && return
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$@" && echo "$*" >"$prefix/packages"
}

# Runs a command with the right to make network namespaces: other users get it in a user namespace.
exec_with_namespaces() {
    [ "$(id -u)" = 0 ] || set -- unshare --user --map-root-user "$@"
    exec "$@"
}

PATH=$PATH:/usr/sbin:/sbin
need iproute2 ip -Version
need python3-venv python3 -c 'import ensurepip'
if [ -n "${BMAHS_ESPHOME_RIG:-}" ]; then
    need build-essential g++ --version
    need libsodium-dev test -f /usr/include/sodium.h
fi
once install_python tests/interop/requirements*.txt
once install_devices tests/interop/sdist.txt
once install_blea tests/interop/blea.txt
