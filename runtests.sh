#!/usr/bin/env bash
# Sets up a virtual environment if need be, then runs the chosen checks.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

usage() {
    cat <<'TEXT'
usage: ./runtests.sh [--codeformat] [--unittests] [--quick] [--coverage] [--simulated-gpu]
                     [--oldest-monai] [--docs]

With no flag: ruff, mypy and all tests.
  -f, --codeformat    ruff on all code, mypy on the source
  -u, --unittests     the tests
  -q, --quick         the tests that are not slow, each with at most two parameter sets and fewer random examples
  -c, --coverage      the tests, with a coverage report
  -g, --simulated-gpu the CUDA tests on a simulated device; then the kernels are compiled, also by the oldest Triton
  -o, --oldest-monai  the fast tests and those of the releases, on the oldest MONAI and NumPy that setup.cfg allows;
                      then those of the trainers, on the oldest nnU-Net
  -d, --docs          build the manual into docs/_build, with warnings as errors

MONAI_FGBG_DATA  folder of real scans; tests that need them skip without it
MONAI_FGBG_VENV  virtual environment to make or use (default: .venv)
PYTHON           interpreter that makes it (default: python3)
TEXT
}

codeformat=false unittests=false docs=false oldest=false simulated=false
pytest_flags=()
workers=(-n auto --maxprocesses 4 --dist worksteal)
export OMP_WAIT_POLICY="${OMP_WAIT_POLICY:-passive}" # else the idle torch threads of one worker spin on another's core
export MONAI_FGBG_HAS_ALL_REQUIREMENTS=1               # so a test that cannot import one fails, and is not skipped
export PYTHONUTF8=1                                    # tests read the manual, which is not in the code page of Windows
quick=(-m "not slow" --hypothesis-profile quick)
[ $# -gt 0 ] || { codeformat=true; unittests=true; }
for flag in "$@"; do
    case "$flag" in
        -f | --codeformat) codeformat=true ;;
        -u | --unittests) unittests=true ;;
        -q | --quick) unittests=true; pytest_flags+=("${quick[@]}" --max-parameter-sets 2) ;;
        -c | --coverage) unittests=true; pytest_flags+=(--cov --cov-report=term-missing) ;;
        -g | --simulated-gpu) simulated=true ;;
        -o | --oldest-monai) oldest=true ;;
        -d | --docs) docs=true ;;
        -h | --help) usage; exit 0 ;;
        *) echo "unknown flag: $flag" >&2; usage >&2; exit 2 ;;
    esac
done

venv="${MONAI_FGBG_VENV:-.venv}"
case "$OSTYPE" in
    msys* | cygwin*) python="$venv/Scripts/python.exe" ;; # Git's bash on Windows
    *) python="$venv/bin/python" ;;
esac
[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"
wanted="$(cat requirements-*.txt setup.cfg | cksum) $PWD"
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
    echo "installing the development requirements into $venv"
    "$python" -m pip install --quiet -r requirements-dev.txt
    "$python" -m pip install --quiet --no-deps -r requirements-nnunet.txt
    echo "$wanted" >"$venv/installed"
fi

# Another version of a package, in a folder that can go before the environment on the path.
install_beside() {
    beside="$(cd "$venv" && pwd)/$1-$2"
    [ -d "$beside/$1" ] || "$python" -m pip install --quiet --no-deps --target "$beside" "$1==$2"
}

if $codeformat; then
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    "$python" -m mypy
fi
if $docs; then
    "$python" -m sphinx -W --keep-going -q -E docs docs/_build
    echo "the manual is at docs/_build/index.html"
fi
if $unittests; then
    "$python" -m pytest "${workers[@]}" ${pytest_flags[@]+"${pytest_flags[@]}"}
fi
if $simulated; then
    CUDA_VISIBLE_DEVICES="" "$python" -m pytest "${workers[@]}" -p tests.devices.plugin -m cuda
    install_beside triton 3.0.0 # that of torch 2.4
    PYTHONPATH="$beside" "$python" -m tests.devices.compiling &
    "$python" -m tests.devices.compiling
    wait $!
fi
if $oldest; then
    oldest_path=""
    for package in monai numpy; do
        version="$(sed -n "s/^ *$package>=//p" setup.cfg)"
        install_beside "$package" "$version"
        rm -rf "$beside/tests" # MONAI's wheel has a package of that name, which could hide ours
        oldest_path="$beside${oldest_path:+:$oldest_path}"
        PYTHONPATH="$oldest_path" "$python" -c "import $package; assert $package.__version__ == '$version'"
    done
    install_beside pandas 2.2.3 # newer ones need NumPy 2
    oldest_path="$beside:$oldest_path"
    PYTHONPATH="$oldest_path" "$python" -m pytest "${workers[@]}" "${quick[@]}"
    PYTHONPATH="$oldest_path" "$python" -m pytest "${workers[@]}" -m slow tests/release
    install_beside nnunetv2 "$(sed -n "s/^ *nnunetv2>=\(.*\),.*/\1/p" setup.cfg)"
    # To save time, only the default trainer and DA5 have their batches compared with nnU-Net's here.
    PYTHONPATH="$beside" "$python" -m pytest "${workers[@]}" tests/nnunet/test_{command,edits,export,loaders,preprocessing,trainers}.py \
        -k "not tells_trainers_apart and not (distribution and (NoD or nnUNetTrainer_))"
fi
