#!/bin/sh
# Builds the environment that PixArt and Sana users have: Python 3.10, torch 2.4 and mmcv 1.7.2.
# mmengine is installed beside it, so that the tests cover the two together. Needs micromamba.
set -eu

if [ $# -ne 1 ]; then
    echo "usage: $0 DIR" >&2
    exit 2
fi
if ! command -v micromamba >/dev/null; then
    echo "$0: micromamba is not on the PATH; it builds this environment from conda-forge." >&2
    exit 1
fi

# micromamba reads a path without a slash as the name of an environment.
case $1 in
    /*) prefix=$1 ;;
    *) prefix=$PWD/$1 ;;
esac

if [ ! -x "$prefix/bin/python" ]; then
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        python=3.10 pytorch-cpu=2.4.1 'torchvision=0.19.1=cpu*' numpy=1.26.4 setuptools=79.0.1 wheel pip
fi

# mmcv's setup.py imports torch and pkg_resources, so it cannot be built in isolation.
MMCV_WITH_OPS=0 "$prefix/bin/python" -m pip install --quiet --no-build-isolation \
    mmcv==1.7.2 numpy==1.26.4 opencv-python==4.10.0.84 yapf==0.40.1 \
    mmengine==0.10.7 accelerate==1.0.1 numba==0.60.0 \
    charset-normalizer==2.1.1 json5==0.9.14 \
    came-pytorch==0.1.3 lion-pytorch==0.2.3 schedulefree==1.4.1 prodigyopt==1.1.2 torch-optimi==0.3.3 \
    pytest==8.3.5 pytest-timeout==2.3.1 pytest-xdist==3.8.0 hypothesis==6.131.0

# mmcv and mmengine ask for the OpenCV that needs a desktop's libraries. Both builds own cv2/.
"$prefix/bin/python" -m pip uninstall --quiet --yes opencv-python
"$prefix/bin/python" -m pip install --quiet --force-reinstall --no-deps opencv-python-headless==4.10.0.84
