import contextlib
import functools
import os
import sys

import pytest

# Set before any framework is imported: tests reach loopback only.
os.environ.update(
    ANONYMIZED_TELEMETRY="false",
    AWS_EC2_METADATA_DISABLED="true",
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    OTEL_SDK_DISABLED="true",
)
# NVIDIA GPUs and Apple's M5 would round the inputs of float32 products to 10 bits.
os.environ["MLX_ENABLE_TF32"] = "0"

if sys.version_info >= (3, 14):  # CrewAI does not run there
    collect_ignore = ["crewai"]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """No test touches the user's own cache."""
    os.environ["KVMEM_CACHE_DIR"] = str(tmp_path_factory.mktemp("default-cache"))
    os.environ["KVMEM_WEIGHTS_DIR"] = str(tmp_path_factory.mktemp("weights"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))  # servers' tokens


@pytest.fixture(scope="session")
def smol():
    """The folder of a real model, downloaded on first use."""
    from kvmem_core.model.files import locate

    return str(locate(SMOL))


@pytest.fixture(scope="session")
def granite():
    """The folder of a real model that calls tools, downloaded on first use."""
    from kvmem_core.model.files import locate

    return str(locate(GRANITE))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("qwen3", dtype="bfloat16")` gives the folder of a random model, built once."""
    from tests.tiny import build

    @functools.cache
    def built(model_type, options):
        return build(tmp_path_factory.mktemp(model_type), model_type, **dict(options))

    def folder(model_type="llama", **options):
        return built(model_type, tuple(sorted(({"dtype": "float32"} | options).items())))

    return folder


@pytest.fixture(scope="session")
def stock():
    """`stock(folder)` gives that model as mlx-lm itself runs it, to compare with."""
    from tests.tiny import Stock

    return functools.cache(Stock)


@pytest.fixture(scope="session")
def reference(stock):
    """`reference(folder, bits)` gives mlx-lm over a cache that loses just what ours does."""
    from tests.tiny import Packing

    return functools.cache(
        lambda folder, bits: Packing(folder, False) if bits == 4 else stock(folder)
    )


@pytest.fixture(scope="session")
def serve():
    """`serve(model_folder, cache_dir)` gives the base URL of a real server, started once."""
    from tests.server.running import serving

    with contextlib.ExitStack() as servers:
        start = functools.cache(lambda *pair: servers.enter_context(serving(*pair)))
        yield lambda model_folder, cache_dir: start(str(model_folder), str(cache_dir))


@pytest.fixture(scope="module", autouse=True)
def close_engines():
    """Those that the adapters share."""
    from kvmem._engines import close_all

    yield
    close_all()


@pytest.fixture(scope="session")
def saying(tmp_path_factory):
    """`saying("Hello", " there")` gives the folder of a model that always says so."""
    from tests import parrot

    return functools.cache(lambda *pieces: parrot.build(tmp_path_factory.mktemp("parrot"), *pieces))


@pytest.fixture(scope="session", params=["in-process", "served"])
def location(request, serve, tmp_path_factory):
    """`location(folder)` gives the options that reach that model, here or through a server."""

    @functools.cache
    def options(folder):
        cache_dir = tmp_path_factory.mktemp("cache")
        if request.param == "served":
            return {"model": folder, "base_url": serve(folder, cache_dir)}
        return {"model": folder, "cache_dir": cache_dir}

    return options


@pytest.fixture
def clang():
    """Skips a test that needs an emulator, on a machine that cannot build one."""
    from tests.metal import emulator

    if missing := emulator.missing():
        required = os.environ.get("KVMEM_TEST_SERVICES")
        (pytest.fail if required else pytest.skip)(missing)


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a tiny random model that takes images."""
    from tests.vision.pictures import tiny_smolvlm

    return tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))
