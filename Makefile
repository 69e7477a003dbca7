# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
NATIVE := $(wildcard native/*/*)
FOLDERS_WITH_C := native/* tests/* examples/* benchmarks
CXX_FILES := $(wildcard $(foreach type,c cpp cu h,$(FOLDERS_WITH_C:=/*.$(type))))
# A file stays on one worker, so that its builds and browsers are set up once.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all lint format bench gstreamer wheels clean

demo: .venv/installed
	$(BIN)/framelane demo $(ARGS)

test: .venv/group-test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test
	$(PYTEST) -m slow $(ARGS)

lint: .venv/group-lint .venv/group-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/group-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

bench: .venv/group-bench
	$(BIN)/python -m benchmarks.host $(ARGS)

# GStreamer loads every library in a plugin's folder, so the rest of the build lies elsewhere.
gstreamer:
	cmake -S . -B build/gstreamer-parts -DFRAMELANE_GSTREAMER=ON
	cmake --build build/gstreamer-parts --target gstframelane --parallel 2
	install -C -D -t build/gstreamer build/gstreamer-parts/native/gstreamer/libgstframelane.so

wheels:
	.ci/build-wheels $(ARGS)

clean:
	rm -rf .venv build dist

.venv/created:
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	touch $@

.venv/installed: .venv/created pyproject.toml CMakeLists.txt $(NATIVE)
	$(PIP) --editable ".[media]"
	touch $@

.venv/group-%: .venv/installed
	$(PIP) --group $*
	touch $@
