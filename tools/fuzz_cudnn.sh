#!/usr/bin/env bash
# Fuzzes the reader of serialised graphs under the address and undefined-behaviour sanitizers.
# usage: tools/fuzz_cudnn.sh [seconds] [folders of more serialised graphs to start from]
set -euo pipefail
cd "$(dirname "$0")/.."
compiler=${CXX:-clang++}
folder=build/fuzz
flags=(-O1 -g1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all)

cmake -B $folder -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_CXX_FLAGS="${flags[*]}"
cmake --build $folder --target treadle_cudnn_frontend
"$compiler" -std=c++20 "${flags[@]}" -fsanitize=fuzzer -Iinclude -Isrc -Iadapters/cudnn \
  -Iadapters/cudnn/include tests/cudnn/fuzz.cpp $folder/adapters/cudnn/libtreadle_cudnn_frontend.a \
  $folder/libtreadle.a -o $folder/fuzz

mkdir -p $folder/corpus
cp tests/cudnn/*.bin $folder/corpus
$folder/fuzz -max_total_time="${1:-60}" -timeout=10 -artifact_prefix=$folder/ $folder/corpus "${@:2}"
