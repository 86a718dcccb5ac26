PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
CXX_SOURCES := $(shell find kernels/src -name '*.cpp' -o -name '*.h')
GENERATED := proto
PROTOS := $(shell find proto -name '*.proto')

.PHONY: run build develop test test-arm test-sanitize check-proto check-install lint format generate clean

run: build ## Build and start the server; pass flags in ARGS
	exec $(BIN)/lodserve serve $(ARGS)

build: $(VENV)/.built ## Compile the kernels and install into the virtual environment

GROUPS := test test-console test-models test-read test-runtimes test-tracing lint
develop: build $(GROUPS:%=$(VENV)/.group-%) ## Build, and install the test and lint tools

test: build $(VENV)/.group-test $(VENV)/.group-test-models ## Run the tests; pass pytest's flags in ARGS
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

test-arm: $(VENV)/.group-build ## Test the aarch64 wheel under qemu; pytest's flags in ARGS
	VENV=$(VENV) .ci/$@ $(ARGS)

test-sanitize: build $(VENV)/.group-test ## Test the kernels under AddressSanitizer and UBSan
	VENV=$(VENV) .ci/$@ $(ARGS)

.PHONY: test-threads
test-threads: ## Stress the pool under ThreadSanitizer; ARGS are the seconds and a seed
	.ci/$@ $(ARGS)

check-proto: build/generator/.ready ## Lint the protocol, compare it with the releases, and check its generated code
	VENV=$(VENV) .ci/$@

check-install: $(VENV)/.group-build ## Install in every supported way, outside the checkout
	VENV=$(VENV) .ci/$@

.PHONY: soak
soak: build $(VENV)/.group-test $(VENV)/.group-test-models ## Check answers, counters and leaks over a million calls; see ARGS=--help
	PYTHONPATH=tests $(BIN)/python -m endurance.soak $(ARGS)

.PHONY: fuzz check-fuzz
FUZZ_SECONDS ?= 600
fuzz: build $(VENV)/.group-fuzz ## Fuzz the decoders, then the operators, each for FUZZ_SECONDS
	VENV=$(VENV) .ci/fuzz build/fuzz --seconds $(FUZZ_SECONDS) $(ARGS)

check-fuzz: build $(VENV)/.group-fuzz ## Fuzz briefly, from the seeds alone
	rm -rf build/$@/corpus
	VENV=$(VENV) .ci/fuzz build/$@ --runs 3000 -seed=1 $(ARGS)

.PHONY: check-monitoring
check-monitoring: build $(VENV)/.group-test ## Check the metrics, alerts and dashboard on a real Prometheus
	$(BIN)/pytest tests/deploy/test_monitoring.py $(ARGS)

.PHONY: check-deploy
check-deploy: build $(VENV)/.group-test $(VENV)/.group-test-models ## Validate deploy/, and fail servers behind HAProxy
	VENV=$(VENV) .ci/$@ $(ARGS)

.PHONY: check-models
check-models: build $(VENV)/.group-test $(VENV)/.group-test-models $(VENV)/.group-test-read ## Fetch the ready-made pipelines and check their answers
	VENV=$(VENV) .ci/$@ $(ARGS)

.PHONY: check-runtimes
check-runtimes: build $(VENV)/.group-test $(VENV)/.group-test-models $(VENV)/.group-test-runtimes ## Test OpenVINO, ncnn, LiteRT, providers, plug-ins and tune
	VENV=$(VENV) .ci/$@ $(ARGS)

.PHONY: check-http
check-http: build $(VENV)/.group-test $(VENV)/.group-test-models $(VENV)/.group-test-tracing ## Test HTTP and traces
	$(BIN)/pytest tests/http $(ARGS)

.PHONY: check-console
check-console: build $(VENV)/.group-test $(VENV)/.group-test-models $(VENV)/.group-test-console ## Use the console in Chromium
	$(BIN)/pytest tests/console $(ARGS)

.PHONY: lint-javascript
lint-javascript: ## Check the JavaScript's format and types; ARGS=--write reformats it
	.ci/$@ $(ARGS)

.PHONY: check-interop
check-interop: build ## Call the server with other people's clients
	VENV=$(VENV) .ci/$@ $(ARGS)

.PHONY: check-lowest
check-lowest: build ## Serve calls on the lowest versions that pyproject.toml allows
	VENV=$(VENV) .ci/$@ $(ARGS)

.PHONY: check-image
check-image: build $(VENV)/.group-test $(VENV)/.group-test-models $(VENV)/.group-test-runtimes ## Build and run the container images; needs root
	VENV=$(VENV) .ci/$@ $(ARGS)

lint: build $(VENV)/.group-lint ## Check format, types and imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES) tests/native/*.cpp

format: $(VENV)/.group-lint ## Reformat Python and C++
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_SOURCES) tests/native/*.cpp

# The generator needs an older protobuf than the server may, so it lives apart.
generate: build/generator/.ready ## Regenerate the protobuf code
	build/generator/bin/python -m grpc_tools.protoc -Iproto --python_out=$(GENERATED) --pyi_out=$(GENERATED) $(PROTOS)

.PHONY: docs
docs: build ## Regenerate the operator reference
	$(BIN)/python docs/generate_operators.py > docs/operators.md

.PHONY: overload
overload: build $(VENV)/.group-test $(VENV)/.group-test-models ## Offer a server four times its capacity under a memory cap; needs root and h2load
	PYTHONPATH=tests $(BIN)/python -m endurance.overload $(ARGS)

.PHONY: fairness
fairness: build $(VENV)/.group-test $(VENV)/.group-test-models ## Measure callers' shares beside an unpaced stream; see ARGS=--help
	PYTHONPATH=tests $(BIN)/python -m endurance.fairness $(ARGS)

.PHONY: bench bench-peers
BENCH_VENV = $(if $(wildcard .venv-bench/.group-bench),.venv-bench,$(VENV))
bench: ## Time the kernels and the server beside their peers; see ARGS=--help
	@$(MAKE) --silent VENV=$(BENCH_VENV) build
	@OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 PYTHONPATH=tests \
		$(BENCH_VENV)/bin/python -m bench $(ARGS)

.PHONY: bench-arm
bench-arm: build ## Estimate the speed on Arm of the kernels and of detect, under qemu; see ARGS=--help
	@VENV=$(VENV) .ci/$@ $(ARGS)

.PHONY: bench-tracking
bench-tracking: build $(VENV)/.group-test-models ## Compare the tracker's accuracy and speed with published ByteTrack packages
	@VENV=$(VENV) .ci/$@

bench-peers: ## Install ONNX Runtime, OpenVINO, Paddle, OpenCV and Pillow for `make bench`, apart
	$(MAKE) VENV=.venv-bench .venv-bench/.group-bench build

.PHONY: bench-serving bench-chart
bench-serving: build $(VENV)/.group-bench-serving ## Time the server and its client beside Triton and MLServer; see ARGS=--help
	@PYTHONPATH=tests $(BIN)/python -m bench.serving $(ARGS)

bench-chart: build $(VENV)/.group-bench-chart ## Draw the results; ARGS are a report.json, or the JSON files of the benchmarks, and an SVG
	@PYTHONPATH=tests $(BIN)/python -m bench.chart $(ARGS)

# A peer that cannot be installed costs only its own rows.
.PHONY: report
report: build ## Write the whole comparison to build/report, to send us; see ARGS=--help
	-@$(MAKE) --silent --keep-going $(VENV)/.group-bench-serving $(VENV)/.group-bench-chart bench-peers
	@PYTHONPATH=tests $(BIN)/python -m bench.report $(ARGS)

clean: ## Remove everything that was built
	rm -rf $(VENV) .venv-bench build dist

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet 'pip>=25.1'
	touch $@

.PRECIOUS: $(VENV)/.group-%
$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	$(PIP) install --quiet --group $*
	touch $@

$(VENV)/.built: $(VENV)/.group-build kernels/CMakeLists.txt $(CXX_SOURCES)
	@echo "Compiling the kernels"
	$(PIP) install --quiet --no-build-isolation -Cbuild-dir=build/$(notdir $(VENV)) --editable .
	touch $@

build/generator/.ready: pyproject.toml $(VENV)/.created
	$(PYTHON) -m venv --without-pip build/generator
	$(PIP) --python build/generator/bin/python install --quiet --group generate
	touch $@
