import pytest
from bench_support import fusedrnn_command
from support import linux_only, run_python

from fusedrnn.jit.targets import host_target

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "PYTHONUNBUFFERED": ""}


def test_info(tmp_path):
    result = fusedrnn_command("info", FUSEDRNN_CACHE_DIR=str(tmp_path / "[bold]"), FUSEDRNN_NUM_THREADS="1")
    for expected in [host_target().name, "1 of", "[bold] (0 kernels", "native (default), onednn, reference", "PyTorch"]:
        assert expected in result.stdout


@pytest.mark.parametrize("name", ["FUSEDRNN_NUM_THREADS", "FUSEDRNN_BACKEND", "FUSEDRNN_DEBUG"])
def test_a_bad_setting_is_named_without_a_traceback(name):
    result = fusedrnn_command("info", **{name: "many"})
    assert result.returncode == 2
    assert result.stderr.startswith(f"fusedrnn: {name} must be")


@pytest.mark.parametrize(("command", "status"), [("info", 0), ("nonsense", 2)])
def test_under_torchrun_a_thread_that_is_late_cannot_abort_the_exit(command, status):
    source = f"""
        import atexit, os, sys
        from fusedrnn.cli.main import main

        class LikeGloo:
            def __del__(self, end=os._exit):
                end(134)

        sys.late, sys.argv[1:] = LikeGloo(), [{command!r}]
        atexit.register(print, "cleaned up")
        main()
    """
    result = run_python(source, check=False, **TORCHRUN)
    assert result.returncode == status
    assert result.stdout.endswith("cleaned up\n")


@linux_only
@pytest.mark.parametrize(("stdout", "status"), [("None", 0), ("open('/dev/full', 'w')", 120)])
def test_under_torchrun_a_closed_or_full_output_has_pythons_status(stdout, status):
    source = f"import sys, fusedrnn.cli.main as cli; sys.stdout, sys.argv[1:] = {stdout}, ['--version']; cli.main()"
    assert run_python(source, check=False, **TORCHRUN).returncode == status
